"""Parsing and chunking documents into passages."""

import asyncio
import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import searchtune
from searchtune import InputError
from searchtune.search.ingest import chunking, limits, sources
from searchtune.search.ingest.chunking import chunk_document
from searchtune.search.ingest.readers import pdf
from searchtune.search.ingest.readers.html import extract_page_text
from tests.support.documents import build_docx, build_docx_paragraph, build_pdf, read_passages

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "documents"

HTML_PAGE = """<html><head><title>Otters | Zoo</title><style>p {}</style></head><body>
<header>Zoo</header><nav>Home</nav><script>track()</script><p hidden>Secret</p>
<h1>Otters<a class="headerlink">¶</a></h1><p>They <b>swim</b>
well &amp; dive.</p><h2>Diet</h2><ul><li>Fish<li>Crabs</ul><pre>a = 1\n# no heading</pre>
<table><tr><th>Kind<th>Kilos<tr><td>Sea<td>30</table><footer>Contact</footer></body></html>"""


def index_files(tmp_path, files, **options):
    for name, content in files.items():
        path = tmp_path / "docs" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    index = searchtune.index(tmp_path / "docs", tmp_path / "index", **options)
    return [index.get_by_index(passage_index) for passage_index in range(len(index))]


def test_html_extraction_removes_boilerplate():
    text = "# Otters\n\nThey swim well & dive.\n\n## Diet\n\n- Fish\n- Crabs\n\n```\na = 1\n# no heading\n```\n\n"
    assert extract_page_text(HTML_PAGE) == text + "Kind: Sea | Kilos: 30;"
    assert extract_page_text('<div>Menu</div><main><a href="https://x.example">Body</a></main>') == "Body"
    assert extract_page_text('<meta charset="windows-1251"><p>Выдра'.encode("cp1251")) == "Выдра"


FIXTURE_PASSAGES = {
    "script_tag.md": [
        ("Style guide", "Never put a <script> tag in a comment. Marker DELTA."),
        ("Style guide > Leave", "Parental leave is 16 weeks. Marker ECHO."),
    ],
    "placeholders.md": [
        (
            "Deploy guide",
            "Set the key to <your-api-key> and connect to <hostname>:5432. The function returns List<String>.",
        ),
        (
            "Deploy guide > Forms",
            "Use a <select> element for choices. Marker ALPHA follows it. Marker BRAVO is the next paragraph.",
        ),
        ("Deploy guide > Later section", "Marker CHARLIE is a later section."),
    ],
    "teaser_article.html": [
        ("Leave policy", "Parental leave is 16 weeks. LIMA"),
        ("Leave policy > Related news", "Canteen opens."),
    ],
    "faq_accordion.html": [
        (
            "FAQ > How long is parental leave? INDIA",
            "Sixteen weeks. JULIET Second tab KILO Price: 20 euro. 10^6 cells. "
            "Plan: Gold | Days: 5; Plan: Gold | Days: 6;",
        )
    ],
    "steps.md": [
        (
            "Steps",
            "5. Turn the valve. 6. Press start. "
            "See the portal (https://hr.example.com/leave) or mail HR (mailto:hr@example.com). "
            "The limit is 20 days. Area is 10^3 m^2. [image: Org chart: Ann leads HOTEL] - [ ] not done - [x] done",
        )
    ],
    "nested_sections.md": [
        ("Handbook > Germany > Leave", "30 days. NOV"),
        ("Handbook > France > Leave", "25 days. OSCAR"),
    ],
    "note_heading.html": [
        (
            "Logging > When to Log",
            "log_min_messages controls levels. Note: Takes effect on reload. "
            "log_min_duration_sample samples slow statements.",
        )
    ],
    "merged_cells.docx": [("Default", "Plan | Region | Seats; Starter | Europe | 5; Starter | Asia | 8;")],
    "superscript.docx": [("Default", "The relay is rated for 10^6 cycles.")],
}


@pytest.mark.parametrize(("name", "expected"), FIXTURE_PASSAGES.items())
def test_fixture_documents_yield_expected_passages(name, expected):
    passages = read_passages(name, (FIXTURE_DIRECTORY / name).read_bytes())
    assert [(passage.title, " ".join(passage.text.split())) for passage in passages] == expected


def test_fixture_documents_are_searchable(tmp_path, caplog):
    paths = [FIXTURE_DIRECTORY / name for name in [*FIXTURE_PASSAGES, "long_table.md", "latin1.html"]]
    index = searchtune.index(paths, tmp_path / "index")
    assert asyncio.run(index.search("Germany", 1))[0].title == "Handbook > Germany > Leave"
    assert "script_tag.md#leave" in [result.url for result in asyncio.run(index.search("parental leave", 3))]
    assert "City: Wismar | Hotel: 176 | Meals: 62 | Taxi: 48" in asyncio.run(index.search("Wismar taxi", 1))[0].text
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "latin1.html: not valid UTF-8" in warning


MARKDOWN = "# Otters\n\nThey [swim](#diet).\n\nDiet\n----\n\n**Fish**.\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", MARKDOWN),
        ("A.MD", "\ufeff" + MARKDOWN.replace("\n", "\r\n")),
        ("a.md", MARKDOWN.replace(" ", "\xa0").encode("utf-16")),
        ("a.md", '---\ntitle: "Otters"\ndraft: no\n---\nThey swim.\n## Diet\nFish.'),
        ("a.rst.txt", "======\nOtters\n======\n\nThey :term:`swim <swimming>`.\n\nDiet\n~~~~\n\nFish.\n"),
        ("a.html", "<title>Zoo</title><h1>Otters</h1>They swim.<h2>Diet</h2>Fish."),
        (
            "a.docx",
            build_docx(
                build_docx_paragraph("Otters", "Heading1")
                + "<w:p><w:del><w:r><w:delText>No </w:delText></w:r></w:del><w:ins><w:r><w:t>They swim.</w:t></w:r>"
                + f"</w:ins></w:p>{build_docx_paragraph('Diet', 'Heading2')}{build_docx_paragraph('Fish.')}"
            ),
        ),
    ],
    ids=range(7),
)
def test_all_formats_yield_the_same_passages(tmp_path, name, content):
    passages = [(passage.title, passage.text) for passage in index_files(tmp_path, {name: content})]
    assert passages == [("Otters", "They swim."), ("Otters > Diet", "Fish.")]


def test_pdf_is_split_at_bookmarks_and_cited_by_page(tmp_path, monkeypatch):
    monkeypatch.setattr(pdf, "has_layout_reader", lambda: False)
    wrapped_lines = ["Otters swim in rivers and along many", "coasts of the northern world."]
    bodies = [wrapped_lines, ["They dive.", "2.1 Diet", "They eat fish."], ["Homes", "They dig."]]
    pages = [["Zoo handbook", *body, f"Page {number}"] for number, body in enumerate(bodies, 1)]
    passages = index_files(tmp_path, {"sea_otters.pdf": build_pdf(pages, [("Diet", 1), ("Homes", 2)])})
    assert [(passage.title, passage.text, passage.url.removeprefix("docs/sea_otters.pdf")) for passage in passages] == [
        ("sea otters", " ".join(wrapped_lines) + "\nThey dive.", "#page=1"),
        ("sea otters > Diet", "They eat fish.", "#page=2"),
        ("sea otters > Homes", "They dig.", "#page=3"),
    ]


def test_pdf_layout_reader_keeps_table_columns_bookmarks_and_pages(tmp_path, monkeypatch):
    pytest.importorskip("liteparse")
    rows = [("City", "Hotel", "Taxi"), ("Bergen", "113", "69"), ("Cork", "116", "68"), ("Faro", "125", "65")]
    # Each line moves the text position between its cells, and back.
    table_lines = ["{})' 150 0 Td ({}) Tj 150 0 Td ({}) Tj -300 0 Td 0 14 Td (".format(*row) for row in rows]
    path = tmp_path / "travel.pdf"
    path.write_bytes(build_pdf([["Book early."], [], table_lines], [("Limits", 2)]))
    source = sources.SourceFile("travel.pdf", path, is_explicit=True)
    first_passage, table_passage = source.read_passages(200)
    assert (first_passage.text, first_passage.url) == ("Book early.", "travel.pdf#page=1")
    assert (table_passage.title, table_passage.url) == ("travel > Limits", "travel.pdf#page=3")
    assert "City: Cork | Hotel: 116 | Taxi: 68" in table_passage.text
    layout_digest = source.compute_digest(200)
    monkeypatch.setattr(sources, "has_layout_reader", lambda: False)
    assert source.compute_digest(200) != layout_digest


def test_long_sections_split_at_sentences_and_ids_survive_other_edits(tmp_path):
    text = "# Otters\n\n" + " ".join(f"Otter number {number} swims." for number in range(200))
    before = index_files(tmp_path, {"a.md": text}, passage_tokens=50)
    assert all(
        passage.text.startswith("Otter") and passage.text.endswith(".") and len(passage.text) < 220
        for passage in before
    )
    assert " ".join(passage.text for passage in before) == text.removeprefix("# Otters\n\n")
    after = index_files(tmp_path, {"a.md": "A new opening.\n\n" + text})
    assert [passage.id for passage in after[1:]] == [passage.id for passage in before]


def test_unreadable_files_are_logged_and_skipped(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 100_000)
    monkeypatch.setattr(chunking, "MAX_PASSAGE_CHARS", 50_000)
    invalid_files = {
        "cut.pdf": (b"%PDF-1.4 ...", "not a readable PDF"),
        "scan.pdf": (build_pdf([[]]), "OCR"),
        "old.docx": (b"\xd0\xcf\x11\xe0", "not a Word file"),
        "bomb.docx": (build_docx(" " * 200_000), "decompresses to over"),
        "deep.docx": (build_docx("<w:sdt><w:sdtContent>" * 1200 + "</w:sdtContent></w:sdt>" * 1200), "not a Word file"),
        "old.pptx": (b"\xd0\xcf\x11\xe0", "not a PowerPoint file"),
        "bomb.pptx": (build_docx(" " * 200_000), "decompresses to over"),
        "old.ipynb": ('{"worksheets": []}', "nbformat 4 (cells"),
        "deep.ipynb": ('{"cells": ' + "[" * 50_000, "not a notebook"),
        "large.ipynb": (" " * 200_000, "over the limit"),
        "deep.md": ("> " * 100 + "Otters.", "nest over"),
        "merged.html": (
            "<table><tr><td rowspan=0 colspan=1000>" + "x" * 99 + "<tr><td><td>" * 99,
            "merged table cells",
        ),
        "titles.html": ("<h1>" + "x" * 100 + "</h1>" + "<h2>a</h2>b" * 600, "passages exceed"),
        "deep.html": ("<div>" * 11_000, "nest too deeply"),
        "bold.html": ("<p>" + "".join(f"<b id={number}>" for number in range(2000)) + "<p>x" * 2000, "nest too deeply"),
        "latin.txt": (b"caf\xe9", "UTF-8"),
        "large.md": ("x" * 200_000, "over the limit"),
        "empty.md": ("", "no text"),
        "prices.csv": ("item,price\nfish,3", "needs `text`"),
    }
    passages = index_files(
        tmp_path, {name: content for name, (content, _) in invalid_files.items()} | {"fine.txt": "Otters."}
    )
    assert [passage.url for passage in passages] == ["docs/fine.txt"]
    for name, (_, expected_message) in invalid_files.items():
        assert any(name in line and expected_message in line for line in caplog.messages), name


def test_hidden_files_links_and_excluded_files_are_not_indexed(tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "secret.md").write_text("Secret.")
    docs_directory = tmp_path / "docs"
    docs_directory.mkdir()
    for name, target in {
        "file.md": "../outside/secret.md",
        "directory": "../outside",
        "loop": ".",
        "gone.md": "x",
    }.items():
        (docs_directory / name).symlink_to(target)
    os.mkfifo(docs_directory / "pipe.txt")
    skipped_files = dict.fromkeys(
        [".env.txt", ".git/a.md", "~$open.docx", "x/drafts/a.md", "api/a.html", "a.png"], "Secret."
    )
    passages = index_files(
        tmp_path, skipped_files | {"api/a.md": "A.", "b.csv": "id;text\n1;B.\n2;"}, exclude=["drafts", "api/*.html"]
    )
    assert [passage.text for passage in passages] == ["A.", "B."]


MARKUP_FRAGMENTS = [
    "<p>",
    "</p>",
    "<h2>",
    "<pre>",
    "<tr>",
    "<table>",
    "<br>",
    "<td colspan=2>",
    "<th rowspan=2>",
    "<ol><li>",
    "<dl><dt id=a>",
    "<dd>",
    "<sup>",
    "<!--",
    "<nav>",
    "# ",
    "```",
    "---",
    "===",
    "\n",
    "\n\n",
]
markup_strategy = st.lists(
    st.sampled_from([*MARKUP_FRAGMENTS, "Otters swim. ", "東京", " "]) | st.text(max_size=3), max_size=60
).map("".join)


@settings(max_examples=60)
@given(markup_strategy)
def test_arbitrary_text_is_parsed_or_rejected_and_chunking_is_lossless(source):
    for read_document in (sources.read_html, sources.read_markdown, sources.read_restructured_text):
        try:
            document = read_document(source.encode())
        except InputError:
            assert "\0" in source
            continue
        passages = chunk_document(document, "a", "a", 32)
        characters = {character for section in document.sections for character in section.text if character.isalnum()}
        assert characters <= {character for passage in passages for character in passage.text}
        assert all(passage.text.strip() and passage.title for passage in passages)
