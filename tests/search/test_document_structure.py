"""What passages keep of a document's structure: anchors, lists, links, tables, code and definitions."""

import io
import json

import pptx
import pytest
from pptx.util import Inches

from searchtune.search.ingest.sources import SourceFile
from tests.support.documents import build_docx, build_docx_paragraph, read_passages


def read_text(name, content):
    return " ".join(word for passage in read_passages(name, content) for word in passage.text.split())


def read_titles_and_urls(name, content):
    return [(passage.title, passage.url.removeprefix(name)) for passage in read_passages(name, content)]


def build_links(*addresses):
    return "".join(f'<li><a href="{address}">Page</a>' for address in addresses)


@pytest.mark.parametrize(
    ("name", "content", "expected_anchors"),
    [
        ("a.md", "# T\nx\n## What's `new` in C++?\nx\n## T\n### Größe\nx", ["", "#whats-new-in-c", "#gr%C3%B6%C3%9Fe"]),
        ("a.md", "## A\nx\n## A\ny\n## B {#custom}\nx", ["#a", "#a-1", "#custom"]),
        ("a.rst", "T\n===\n\n2.1 Straße é\n---\n\nx\n\nT\n---\n\n日本\n~~~\n\nx", ["#strasze-e", "#section-1"]),
        ("a.txt", "T\n===\n\nA\n---\n\nx", [""]),
        ("a.html", '<h2 id="a b">A</h2>x<h3>B</h3>x<h2>C</h2>x', ["#a%20b", "#a%20b", ""]),
        ("a.html", "<div id=s><div><h2><a id=i></a>A</h2></div>x</div><a name=n></a><h2>B</h2>x", ["#s", "#n"]),
        ("a.html", "<div id=earlier>x</div><h2>A</h2>x<h2><span id=b>B</span></h2>x", ["", "", "#b"]),
    ],
)
def test_urls_end_in_the_section_anchor(name, content, expected_anchors):
    assert [url for _, url in read_titles_and_urls(name, content)] == expected_anchors


@pytest.mark.parametrize(
    ("html", "expected"),
    [
        ("<ol start=4><li><p>a<li value=9>b<ol type=a><li>c</ol><li><li>d</ol>", "4. a 9. b a. c 11. d"),
        ("<ol reversed><li>a<li>b</ol>", "2. a 1. b"),
        ("<input type=checkbox checked>a<input type=checkbox>b<input value=c>", "[x] a [ ] b"),
        ("2<sup>n + 1</sup> 1<sup>st</sup> 5<sup><a href=#f>1</a></sup>", "2^(n + 1) 1st 5[1]"),
        ("H<sub>2</sub>O 101<sub>2</sub> <math alttext='x^2'><mi>x</mi></math>", "H2O 101_2 x^2"),
        ("<a href=b.html>b</a> <a href=https://x.example/c>c d</a>", "b c d (https://x.example/c)"),
        ("<a href=https://x.example/>x.example</a> <a href=https://x.example/8>PEP 8</a>", "x.example PEP 8"),
        ("<link rel=canonical href=https://x.example/a><a href=https://x.example/b>b</a>", "b"),
        ("<button aria-controls=p>a</button><div id=p hidden>b</div><button>Copy</button><p hidden>c", "a b"),
        ("<article><header>a</header>b<aside>c</aside></article><aside>Advertisement</aside>", "a b c"),
        ("<div class=admonition><p class=admonition-title>Warning<p>a</div>", "Warning: a"),
        ("<dl><div><dt>a<dt>b<dd><p>c</div><dt>d<dd></dl>", "a, b: c d:"),
        (f"<ul>{build_links('#a', 'b.html', 'c.html')}</ul><div class=toc>Contents</div>a", "a"),
        (
            f"These pages are all deprecated:<ul>{build_links('a', 'b', 'c')}</ul>",
            "These pages are all deprecated:" + " - Page" * 3,
        ),
        (f"<ul>{build_links(*['//x.example'] * 3)}</ul>", " ".join(["- Page (//x.example)"] * 3)),
        ("<table><tr><td><h2>Layout</h2>a<td><p>b</table>", "a b"),
        ("<table><tr><td><b>A</b><td><b>B</b><tr><td>1<td></table>", "A | B; A: 1;"),
        ("<table><tr><td>A<td>B<td>C<tr><td><td colspan=2>1</table>", "A | B | C; | 1 | 1;"),
        (
            "<table><tr><th rowspan=2>Plan<th colspan=2>2026<tr><th>Q1<th>Q2<tr><td colspan=3>Paid"
            "<tr><td rowspan=2>Gold<td>1<td>2<tr><td colspan=2>3</table>",
            "Paid; Plan: Gold | 2026 Q1: 1 | 2026 Q2: 2; Plan: Gold | 2026 Q1, 2026 Q2: 3;",
        ),
        ("<ul><li>" * 3000 + "a", "- " * 24 + "a"),
    ],
    ids=lambda value: value[:30],
)
def test_html_elements_are_converted_to_text(html, expected):
    assert read_text("a.html", html) == expected


@pytest.mark.parametrize(
    "line",
    [
        "<script> is not allowed.",
        "<pre> keeps spaces.",
        "<!-- opens a comment.",
        "<style>",
        "<your-api-key>",
        "Use <del>, <table>, <h1> or <textarea>.",
        'A <div class="toc"> lists sections.',
        "<s>[INST] Hello [/INST]</s>",
        "Map<K, V> and Option<T> with a <b and c> d",
    ],
)
def test_markdown_text_that_resembles_html_is_kept(line):
    passages = read_passages("a.md", f"{line}\n\n## Next\n\nMarker.")
    assert [(passage.title, passage.text) for passage in passages] == [("Default", line), ("Default > Next", "Marker.")]


def test_markdown_html_elements_are_converted_and_its_table_of_contents_is_omitted():
    markdown = (
        "- [One](#one)\n- [Two](#two)\n- [Three](#three)\n\n<!-- a\n\ncomment -->\n<style>\np {}\n</style>\n\n"
        "<details>\n<summary>Set <name></summary>\n\nSee [setup](../setup.md).<br>Press <kbd>F1</kbd>.\n</details>\n\n"
        "<table><tr><th>A<th>B<tr><td>1<td>2</table>\n\n### Note\n\nLast."
    )
    expected = "Set <name> See setup (../setup.md). Press F1. A: 1 | B: 2; Note: Last."
    assert read_text("a.md", markdown) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.html", f"<h1>Index</h1><ul>{build_links(*'abc')}</ul>"), ("a.rst", "Index\n=====\n\n.. toctree::\n\n   a\n")],
)
def test_navigation_page_has_no_passages_and_no_warning(tmp_path, caplog, name, content):
    (tmp_path / name).write_text(content)
    assert not list(SourceFile(name, tmp_path / name, is_explicit=True).read_passages(200))
    assert not caplog.messages


def test_definition_entries_are_sections_and_the_outer_section_resumes():
    signature = "run(" + "argument, " * 8 + "last)"
    html = (
        f"<h1>API</h1><section id=s><h2>Jobs</h2><dl><dt id=Job>class Job<dd>A job.<dl><dt id=Job.run>{signature}"
        f"<dd>{'It runs now. ' * 100}</dl>Jobs are cheap.</dl>After the list.</section>After the section."
    )
    assert read_titles_and_urls("a.html", html) == [
        ("API > Jobs > class Job", "#Job"),
        *[("API > Jobs > class Job > run", "#Job.run")] * 2,
        ("API > Jobs > class Job", "#Job"),
        ("API > Jobs", "#s"),
        ("API", ""),
    ]
    assert read_passages("a.html", html)[1].text.startswith(signature)


def test_split_table_repeats_an_undeclared_header_and_the_name_of_a_split_row():
    rows = "".join(f"<tr><td>City{number}<td>{number}" for number in range(60))
    long_row = "<tr><td><p>Wismar<p>" + " ".join(f"Sentence {number}." for number in range(40))
    passages = read_passages("a.html", f"<table><tr><td>City<td>Taxi{rows}{long_row}</table>After.", 50)
    assert len(passages) > 8
    assert all(passage.text.startswith("City | Taxi;\n") for passage in passages)
    assert all("Wismar" in passage.text for passage in passages if "Sentence" in passage.text)
    assert all(any(f"City{number} | {number};" in passage.text for passage in passages) for number in range(60))


def test_code_block_is_split_only_if_long_and_every_part_is_fenced():
    short_code = "```\n" + "\n\n".join(f"a{number} = 1" for number in range(10)) + "\n```"
    long_code = "```\n" + "\n".join(f"b{number} = 1" for number in range(60)) + "\n```"
    passages = read_passages("a.md", f"{'Some words. ' * 10}\n\n{short_code}\n\n{long_code}", 50)
    assert any(short_code in passage.text for passage in passages)
    long_parts = [passage.text for passage in passages if "\nb" in passage.text]
    assert len(long_parts) > 3
    assert all(text.startswith("```\n") and text.endswith("\n```") for text in long_parts)


def test_word_keeps_alt_text_and_bookmarks_without_its_table_of_contents():
    drawing_namespace = "http://schemas.openxmlformats.org/drawingml/2006"
    image = (
        f'<w:p><w:r><w:drawing><inline xmlns="{drawing_namespace}/wordprocessingDrawing"><docPr descr="Org chart"/>'
        f'<graphic xmlns="{drawing_namespace}/main"><graphicData><pic xmlns="{drawing_namespace}/picture"><blipFill>'
        f'<blip xmlns="{drawing_namespace}/main" r:link="image" '
        'xmlns:r="http://schemas.openxmlformats.org/officeDocument/2006/relationships"/>'
        "</blipFill></pic></graphicData></graphic></inline></w:drawing></w:r></w:p>"
    )
    heading = build_docx_paragraph("Team", "Heading2").replace("<w:r>", '<w:bookmarkStart w:name="_Toc1"/><w:r>')
    package_namespace = "http://schemas.openxmlformats.org/package/2006/relationships"
    members = {
        "word/_rels/document.xml.rels": f'<Relationships xmlns="{package_namespace}">'
        '<Relationship Id="image" Type="image" Target="chart.png"/></Relationships>',
        "word/styles.xml": '<w:styles xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main">'
        '<w:style w:type="paragraph" w:styleId="TOC1"><w:name w:val="toc 1"/></w:style></w:styles>',
    }
    [passage] = read_passages("a.docx", build_docx(build_docx_paragraph("Team 1", "TOC1") + heading + image, members))
    assert (passage.title, passage.text, passage.url) == ("Default > Team", "[image: Org chart]", "a.docx#_Toc1")


def test_notebook_keeps_markdown_code_and_bounded_text_outputs():
    outputs = [
        {"output_type": "stream", "text": ["\x1b[32mdone\x1b[0m\n"]},
        {"output_type": "display_data", "data": {"image/png": "AAAA", "text/plain": ["<Figure size 640x480>"]}},
        {"output_type": "execute_result", "data": {"text/plain": "0.93"}},
        {"output_type": "error", "ename": "KeyError", "evalue": "'a'", "traceback": []},
    ]
    cells = [
        {"cell_type": "markdown", "source": ["# Churn\n", "## Fit\n", "Set <key>."]},
        {"cell_type": "code", "source": ["# fit\n", "a <b"], "outputs": outputs},
        {"cell_type": "markdown", "source": "## Fit"},
        {"cell_type": "code", "source": "", "outputs": [{"text": "first " + "step " * 9000 + "last"}]},
    ]
    passage, *log_passages = read_passages("a.ipynb", json.dumps({"nbformat": 4, "cells": cells}))
    assert (passage.title, passage.url, log_passages[0].url) == ("Churn > Fit", "a.ipynb#fit", "a.ipynb#fit-1")
    assert passage.text == "Set <key>.\n\n```\n# fit\na <b\n```\n\nOutput:\n\n```\ndone\n0.93\nKeyError: 'a'\n```"
    assert "first" in log_passages[0].text and "last" in log_passages[-1].text and len(log_passages) <= 3


def test_powerpoint_slides_are_sections_with_tables_groups_and_notes():
    presentation = pptx.Presentation()
    title_slide, list_slide, blank_slide = (
        presentation.slides.add_slide(presentation.slide_layouts[index]) for index in (0, 1, 6)
    )
    title_slide.shapes.title.text = "Roadmap"
    title_slide.placeholders[1].text = "For <team>"
    list_slide.shapes.title.text = "Steps"
    frame = list_slide.placeholders[1].text_frame
    frame.text = "Plan\vahead\nShip 10"
    for paragraph in frame.paragraphs:
        properties = paragraph._p.get_or_add_pPr()
        properties.append(properties.makeelement(pptx.oxml.ns.qn("a:buAutoNum"), {"startAt": "3"}))
    frame.paragraphs[0].runs[1].hyperlink.address = "https://x.example/plan"
    exponent = frame.paragraphs[1].add_run()
    exponent.text = "6"
    exponent._r.get_or_add_rPr().set("baseline", "30000")
    list_slide.notes_slide.notes_text_frame.text = "Go slowly."
    table = blank_slide.shapes.add_table(3, 2, 0, Inches(2), Inches(4), Inches(2)).table
    for cell, text in zip(table.iter_cells(), ["Plan", "Days", "Gold", "5", "", "6"], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    text_box = blank_slide.shapes.add_group_shape().shapes.add_textbox(0, 0, Inches(1), Inches(1))
    text_box.text = "Above"
    text_box.element.xpath(".//p:cNvPr")[0].set("descr", "A logo")
    presentation.save(file := io.BytesIO())
    passages = read_passages("a.pptx", file.getvalue())
    assert [(passage.title, " ".join(passage.text.split()), passage.url) for passage in passages] == [
        ("Roadmap", "For <team>", "a.pptx"),
        (
            "Roadmap > Steps",
            "3. Plan ahead (https://x.example/plan) 4. Ship 10^6 Speaker notes: Go slowly.",
            "a.pptx#slide=2",
        ),
        ("Roadmap > Slide 3", "[image: A logo] Above Plan: Gold | Days: 5; Plan: Gold | Days: 6;", "a.pptx#slide=3"),
    ]
