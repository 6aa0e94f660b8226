"""Measures how much of an HTML manual's main text is in its passages, and the CPU time of conversion.

    python benchmarks/document_coverage.py /usr/share/doc/postgresql-doc-15/html /usr/share/doc/python3.11/html
    PYTHONPATH=OLD_CHECKOUT/src python benchmarks/document_coverage.py --release ...    # commit c35320b

The reference text comes from the standard library's HTML parser, which shares no code with the converter. It knows
the markup of DocBook and Sphinx only. Words are counted per page with their multiplicity, in passage texts and in
distinct title components, so a lost sentence counts even if its words occur elsewhere on the page.
"""

import argparse
import importlib
import logging
import re
import time
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

PASSAGE_TOKENS = 200
INDEX_PAGE = re.compile(r"(bookindex|genindex.*|py-modindex|search)\.html")
NAVIGATION_CLASSES = {"navheader", "navfooter", "toc", "toctree-wrapper", "contents", "headerlink"}
VOID_TAGS = {"br", "hr", "img", "input", "link", "meta", "col", "wbr"}
INLINE_TAGS = {"a", "abbr", "acronym", "b", "cite", "code", "dfn", "em", "i", "kbd", "samp", "span", "strong", "sub"}


class MainTextParser(HTMLParser):
    def __init__(self, has_main_role):
        super().__init__()
        self.has_main_role = has_main_role
        self.open_elements = [("", False)]  # (tag, whether its text is main text)
        self.parts = []

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        is_root = attributes.get("role") == "main" if self.has_main_role else tag == "body"
        is_excluded = tag in ("script", "style") or NAVIGATION_CLASSES & set((attributes.get("class") or "").split())
        if tag not in VOID_TAGS:
            self.open_elements.append((tag, (is_root or self.open_elements[-1][1]) and not is_excluded))
        self.parts.append("" if tag in INLINE_TAGS else " ")

    def handle_endtag(self, tag):
        if any(open_tag == tag for open_tag, _ in self.open_elements):
            while self.open_elements.pop()[0] != tag:
                pass
        self.parts.append("" if tag in INLINE_TAGS else " ")

    def handle_data(self, data):
        if self.open_elements[-1][1]:
            self.parts.append(data)


def count_words(text):
    return Counter(re.findall(r"\w+", text))


def count_reference_words(path):
    if INDEX_PAGE.fullmatch(path.name):
        return Counter()
    html = path.read_text()
    parser = MainTextParser(has_main_role='role="main"' in html)
    parser.feed(html)
    return count_words("".join(parser.parts))


def count_passage_words(passages):
    title_paths = {tuple(passage.title.split(" > ")) for passage in passages}
    headings = {path[:length] for path in title_paths for length in range(1, len(path) + 1)}
    return count_words(" ".join([*(path[-1] for path in headings), *(passage.text for passage in passages)]))


def measure_manual(directory, read_passages, worst_page_count):
    paths = sorted(directory.rglob("*.html"))
    start = time.process_time()
    passages = {path: read_passages(path) for path in paths}
    cpu_seconds = time.process_time() - start
    reference_words = {path: count_reference_words(path) for path in paths}
    missing_words = {path: reference_words[path] - count_passage_words(passages[path]) for path in paths}
    word_count = sum(words.total() for words in reference_words.values())
    missing_count = sum(words.total() for words in missing_words.values())
    all_passages = [passage for path in paths for passage in passages[path]]
    print(
        f"{directory}: {len(paths):,} pages, {word_count:,} words, {1 - missing_count / word_count:.3%} in passages\n"
        f"  {len(all_passages):,} passages, {sum(len(passage.text) for passage in all_passages):,} characters, "
        f"{sum(len(passages[path]) for path in paths if INDEX_PAGE.fullmatch(path.name)):,} from index pages, "
        f"{sum('#' in passage.url for passage in all_passages):,} with an anchor; {cpu_seconds:.1f} CPU seconds"
    )
    for path in sorted(paths, key=lambda path: -missing_words[path].total())[:worst_page_count]:
        print(f"  {path.relative_to(directory)}: {missing_words[path].total()} {missing_words[path].most_common(8)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--release", action="store_true", help="use the module names of commit c35320b")
    parser.add_argument("--worst-pages", type=int, default=0, help="list the pages that lose the most words")
    arguments = parser.parse_args()
    sources = importlib.import_module(f"searchtune.search.{'' if arguments.release else 'ingest.'}sources")
    logging.disable(logging.WARNING)

    def read_passages(path):
        if arguments.release:
            return list(sources.Source(path.name, path, True).passages(PASSAGE_TOKENS))
        return list(sources.SourceFile(path.name, path, True).read_passages(PASSAGE_TOKENS))

    for directory in arguments.directories:
        measure_manual(directory, read_passages, arguments.worst_pages)


if __name__ == "__main__":
    main()
