"""Small corpora for the question synthesis tests."""

import searchtune
from tests.support.commands import write_rows


def build_test_index(directory, passages):
    searchtune.index(write_rows(directory / "passages.jsonl", passages), directory / "index")
    return directory / "index"


def make_passage(title, text):
    return {"id": title, "title": title, "text": text}


# A three-hop chain for the LLM writer

BOOK, AUTHOR, ACCELERATOR = "The Mom Test", "Rob Fitzpatrick", "Y Combinator"
FACTS = {
    BOOK: f"{AUTHOR} wrote {BOOK}.",
    AUTHOR: f"{ACCELERATOR} took the first start-up of {AUTHOR} in summer 2007.",
    ACCELERATOR: f"{ACCELERATOR} is an accelerator that was launched in March 2005.",
}
THREE_HOP_PASSAGES = [
    make_passage(BOOK, f"{BOOK} is a guide to talking with customers."),
    make_passage(AUTHOR, f"{FACTS[BOOK]} He teaches."),
    make_passage("Alumni", FACTS[AUTHOR]),
    make_passage(ACCELERATOR, FACTS[ACCELERATOR]),
]


# Encyclopedia-style passages for the rule-based writer

FILM_PASSAGES = [
    make_passage("Red Sky (film)", "Red Sky is a 1948 Italian drama film directed by Ugo Neri and starring Ada Bell."),
    make_passage("Blue Lake", "Blue Lake is a 1952 French comedy film directed by Ugo Neri."),
    make_passage(
        "Ugo Neri", "Ugo Neri (3 May 1901 \u2013 9 June 1980) was a film director. He was born in Lodi, Italy."
    ),
    make_passage("Po Valley", "Towns here include Lodi."),
]
