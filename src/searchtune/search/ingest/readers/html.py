"""Reads the main content of an HTML page."""

import codecs
import re

from selectolax.lexbor import LexborHTMLParser, LexborNode

from searchtune.search.ingest.limits import check_text_size
from searchtune.search.ingest.markup.converter import convert_to_sections
from searchtune.search.ingest.markup.links import is_external_address
from searchtune.search.ingest.markup.parsing import parse_html
from searchtune.search.ingest.structure import Document, Heading
from searchtune.utils.errors import InputError

_NON_CONTENT_SELECTOR = (
    "noscript, template, svg, canvas, iframe, object, select, textarea, dialog, nav, rt, rp, "
    "[role=navigation], [role=banner], [role=contentinfo], [role=complementary], [role=search], [role=dialog], "
    ".headerlink, .mw-editsection, .navbox, .navheader, .navfooter, sup.reference, .linenos, "
    ".index > p:has(+ .indexdiv)"
)
_HIDDEN_SELECTOR = (
    "[hidden]:not([hidden=until-found]), [aria-hidden=true], [style*='display:none'], [style*='display: none']"
)
_BOILERPLATE_SELECTOR = (
    "header, footer, aside, #header, #footer, #sidebar, .footer, .sidebar, .navbar, .menu, .breadcrumbs"
)
_PANEL_NAME = re.compile(r"accordion|collaps|tab-?pane|faq", re.I)
_ENCODING_DECLARATION = re.compile(rb"<meta[^>]+charset", re.I)
_ORIGIN = re.compile(r"https?://[^/]+/")


def read_html(data: bytes) -> Document:
    check_text_size(len(data))
    _check_encoding(data)
    tree = parse_html(data)
    canonical_link = tree.head and tree.head.css_first("link[rel=canonical]")
    origin = _ORIGIN.match(canonical_link.attrs.sget("href")) if canonical_link else None
    title_node = tree.css_first("head > title") or tree.css_first("h1")
    title = title_node.text() if title_node else ""

    def is_address_kept(address: str) -> bool:
        return is_external_address(address) and not (origin and address.startswith(origin[0]))

    main = _select_main_content(tree)
    return Document(title, convert_to_sections(main, is_address_kept) if main else [])


def extract_page_text(html: str | bytes) -> str:
    """Return a web page's main text, with Markdown-style headings and without link addresses, which no tool opens."""
    main = _select_main_content(parse_html(html))
    blocks = []
    written_headings: set[Heading] = set()
    for section in convert_to_sections(main, lambda address: False) if main else []:
        if section.path and (heading := section.path[-1]) not in written_headings:
            written_headings.add(heading)
            blocks.append(f"{'#' * min(heading.level, 6)} {heading.text}")
        blocks.append(section.text)
    return "\n\n".join(filter(None, blocks))


def _check_encoding(data: bytes) -> None:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or _ENCODING_DECLARATION.search(data, 0, 1024):
        return
    try:
        data.decode()
    except UnicodeDecodeError:
        raise InputError(
            'not valid UTF-8; save the file as UTF-8, or declare its encoding, as in <meta charset="windows-1252">'
        ) from None


def _select_main_content(tree: LexborHTMLParser) -> LexborNode | None:
    if not (body := tree.body):
        return None
    body.strip_tags(["script", "style"])
    _remove_elements(body.css(_NON_CONTENT_SELECTOR))
    _remove_hidden_elements(body)
    if (main := body.css_first("main, [role=main]")) and main.text(strip=True):
        return main
    # Inside an article or a section, these elements hold its title, notes and footnotes.
    _remove_elements([node for node in body.css(_BOILERPLATE_SELECTOR) if not _is_in_sectioning_content(node)])
    articles = body.css("article")
    if len(articles) == 1 and articles[0].css_first("h1") and 2 * len(articles[0].text()) > len(body.text()):
        return articles[0]
    return body


def _remove_hidden_elements(body: LexborNode) -> None:
    """Tabs and accordion panels are content, and so are the buttons that name them."""
    panel_ids = {name for node in body.css("[aria-controls]") for name in node.attrs.sget("aria-controls").split()}
    _remove_elements(
        [node for node in body.css(_HIDDEN_SELECTOR) if node.id not in panel_ids and not _has_panel_name(node)]
    )
    _remove_elements([node for node in body.css("button") if not _is_panel_button(node)])


def _has_panel_name(node: LexborNode) -> bool:
    return bool(_PANEL_NAME.search(f"{node.attrs.sget('class')} {node.attrs.sget('role')}"))


def _is_panel_button(button: LexborNode) -> bool:
    return (
        any(name in button.attrs for name in ("aria-controls", "aria-expanded", "aria-selected"))
        or button.attrs.sget("role") == "tab"
        or _has_panel_name(button)
        or (button.parent is not None and button.parent.tag in ("h1", "h2", "h3", "h4", "h5", "h6", "dt"))
    )


def _is_in_sectioning_content(node: LexborNode, max_depth: int = 4) -> bool:
    if not max_depth or not (parent := node.parent):
        return False
    return parent.tag in ("article", "section") or _is_in_sectioning_content(parent, max_depth - 1)


def _remove_elements(nodes: list[LexborNode]) -> None:
    for node in nodes:
        if node.tag != "body":
            node.decompose(recursive=False)
