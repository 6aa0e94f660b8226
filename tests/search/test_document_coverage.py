"""Property: every visible word of a generated document is in some passage. Each word occurs once in its document."""

import random
import re

import pytest

from tests.support.documents import build_docx, build_docx_paragraph, read_passages

WORD_PATTERN = re.compile(r"word\d+x")


class DocumentGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.words = []

    def generate_words(self):
        count = self.random.choice([1, 1, 2, 3, 8, 40])
        self.words += [f"word{len(self.words) + offset}x" for offset in range(count)]
        return " ".join(self.words[-count:])

    def fill_template(self, templates, depth=0):
        """Replace `{text}` with new words, and `{blocks}` with nested templates."""

        def generate_field(match):
            if match[1] == "text" or depth == 3:
                return self.generate_words()
            return self.repeat_part(lambda: self.fill_template(templates, depth + 1), max_count=2)

        return re.sub(r"\{(text|blocks)\}", generate_field, self.random.choice(templates))

    def repeat_part(self, generate_part, max_count):
        return "".join(generate_part() for _ in range(self.random.randint(1, max_count)))


HTML_TEMPLATES = [
    *(f"<h{level}>{{text}}</h{level}>" for level in range(1, 5)),
    "{text} <b>{text}</b><br><sup>{text}</sup> <a href=b.html>{text}</a> <img alt='{text}'>",
    "<p>{text}. {text}:</p>",
    "<pre>{text}\n\n{text}</pre>",
    "<ol><li>{blocks}<li><li>{blocks}</ol>",
    "<dl><dt>{text}<dd>{blocks}<dt>{text}<dt>{text}<dd></dl>",
    "<dl><dt id=a>{text}({text})<dd>{blocks}<dt>{text}</dl>",
    "<div class=note><h3>{text}</h3>{blocks}</div>",
    "<section>{blocks}</section>",
    "<blockquote><h3>{text}</h3></blockquote>",
    "<details><summary>{text}</summary>{blocks}</details>",
    "<table><caption>{text}</caption><tr><th>{text}<th>{text}<th>{text}<tr><td rowspan=2>{blocks}<td>{text}"
    "<tr><td>{text}<td><td>{text}</table>",
    "<table><tr><td colspan=2>{text}<tr><td>{blocks}<td rowspan=9>{text}<tr><td colspan=3>{text}</table>",
    "<table><thead><tr><th colspan=2>{text}<th>{text}<tr><th>{text}<th>{text}</thead></table>",
]
MARKDOWN_TEMPLATES = [
    *(f"{'#' * level} {{text}}\n\n" for level in range(1, 5)),
    *(
        template.replace("TAG", tag)
        for tag in ("script", "select", "textarea", "title", "del", "nav", "pre", "template", "api-key", "!--")
        for template in ("{text} <TAG> {text}\n\n", "<TAG> {text}\n\n", "<TAG>\n{text}\n\n")
    ),
    "{text} **{text}** `{text}` [{text}](a.md) ![{text}](a.png)\n\n",
    "```\n{text}\n# {text}\n```\n\n",
    "3. {text}\n   - [x] {text}\n\n     > {text}\n4. {text}\n\n",
    "> [!NOTE]\n> ### {text}\n> {text}\n\n",
    "| {text} | {text} |\n|-|-|\n| {text} | |\n| {text} | {text} <select> {text} |\n\n",
    "<div>\n{text} <textarea> {text}\n</div>\n\n",
]
WORD_PARAGRAPH = build_docx_paragraph("{text}")
WORD_CELL = f"<w:tc>{WORD_PARAGRAPH}</w:tc>"
WORD_TEMPLATES = [
    *(build_docx_paragraph("{text}", style) for style in ("Heading1", "Heading2", "Heading3", "Normal")),
    '<w:p><w:r><w:rPr><w:vertAlign w:val="superscript"/></w:rPr><w:t>{text}</w:t></w:r></w:p>',
    "<w:p><w:ins><w:r><w:t>{text} &lt;script&gt; {text}</w:t></w:r></w:ins></w:p>",
    f"<w:tbl><w:tr><w:trPr><w:tblHeader/></w:trPr>{WORD_CELL * 2}</w:tr><w:tr>{WORD_CELL * 3}</w:tr></w:tbl>",
    f'<w:tbl><w:tr><w:tc><w:tcPr><w:vMerge w:val="restart"/></w:tcPr>{WORD_PARAGRAPH}</w:tc>{WORD_CELL}</w:tr>'
    f"<w:tr><w:tc><w:tcPr><w:vMerge/></w:tcPr><w:p/></w:tc>{WORD_CELL}</w:tr>"
    f'<w:tr><w:tc><w:tcPr><w:gridSpan w:val="2"/></w:tcPr>{WORD_PARAGRAPH}</w:tc></w:tr></w:tbl>',
]


@pytest.mark.parametrize(
    ("name", "templates", "encode_document"),
    [
        ("a.html", HTML_TEMPLATES, str.encode),
        ("a.md", MARKDOWN_TEMPLATES, str.encode),
        ("a.docx", WORD_TEMPLATES, build_docx),
    ],
    ids=["html", "markdown", "word"],
)
def test_every_visible_word_is_in_a_passage(name, templates, encode_document):
    for seed in range(60):
        generator = DocumentGenerator(seed)
        source = "".join(generator.fill_template(templates) for _ in range(8))
        passages = read_passages(name, encode_document(source), passage_tokens=generator.random.choice([32, 200]))
        found_words = {word for passage in passages for word in WORD_PATTERN.findall(f"{passage.title} {passage.text}")}
        assert found_words == set(generator.words), f"seed {seed}"
