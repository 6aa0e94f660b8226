"""Parsing a response's citations, and checking them against the retrieved sources."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

from searchtune.types import Message

_NUMBER = r"[1-9]\d{0,2}"  # a longer number is a year
_SOURCE = r"[A-Za-z_]+:(?!//)[^\s\[\]\u3010\u3011,]{1,200}"
CITATION_MARKER = re.compile(rf"[\[\u3010]\^?((?:{_NUMBER}|{_SOURCE})(?:, ?(?:{_NUMBER}|{_SOURCE}))*)[\]\u3011]")
URL = re.compile(r"https?://[^\s<>\"\[\]]+")
_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]+`", re.DOTALL)
_SUBSCRIPTS = re.compile(r"(?<=[A-Za-z_])(?:\[\d+\])+")
_JSON_KEY = re.compile(r'":\s*\[')


@dataclass(frozen=True)
class RetrievedSources:
    ids: list[str]
    """The ids of the search results, in the order in which the model saw them."""
    text: str = ""
    """The text of all non-assistant messages."""
    passages: list[str] | None = None
    """The text shown for each of `ids`; None if it is unknown."""
    tool_outputs: list[str] = field(default_factory=list)
    """The tool outputs that are not search results, such as opened pages."""

    @classmethod
    def from_passages(cls, passages: Sequence[str], ids: Sequence[str] = ()) -> "RetrievedSources":
        """Without `ids`, a passage's id is its rank."""
        passage_ids = list(ids or map(str, range(1, len(passages) + 1)))
        return cls(passage_ids, "\n".join(passages), list(passages))

    @cached_property
    def _urls(self) -> set[str]:
        return {_normalize_url(url) for url in (*self.ids, *URL.findall(self.text))}

    def has_citation(self, citation: str) -> bool:
        """Return whether `citation` is a retrieved URL, a result id, or the 1-based rank of a result."""
        if URL.fullmatch(citation):
            return _normalize_url(citation) in self._urls
        return self.get_rank(citation) > 0

    def get_rank(self, citation: str) -> int:
        """Return the 1-based rank of the result that `citation` names by rank or id, or 0 if there is none."""
        target = citation.split(":", 1)[-1]
        if re.fullmatch(_NUMBER, target) and int(target) <= len(self.ids):
            return int(target)
        return next((self.ids.index(name) + 1 for name in (target, citation) if name in self.ids), 0)


def extract_shown_passages(messages: Sequence[Message]) -> list[str]:
    """Return the text shown for each result, indexed by rank - 1.

    A repeated result may be shown as a pointer or another excerpt, so its text is that of all results with its id.
    """
    result_ids: list[str] = []
    texts_by_id = defaultdict[str, dict[str, None]](dict)
    for message in messages:
        if message_ids := message.get("result_ids"):
            result_ids += message_ids
            for result_id, text in zip(message_ids, _split_results(message), strict=False):
                texts_by_id[result_id][text] = None
    return ["\n".join(texts_by_id[result_id]) for result_id in result_ids]


def _split_results(message: Message) -> list[str]:
    """Every result has the same number of lines: that of `agent.result_template`."""
    from searchtune.agent.loop import LAST_TURN_NOTICE, SEARCH_FIRST_TEMPLATE  # slow to import

    content = str(message["content"]).removesuffix(f"\n{LAST_TURN_NOTICE}")
    if message["role"] == "user":
        prefix, suffix = SEARCH_FIRST_TEMPLATE.partition("{question}")[0].split("{results}")
        content = content.removeprefix(prefix).partition(suffix)[0]
    lines = content.split("\n")
    lines_per_result = max(1, len(lines) // len(message["result_ids"]))
    return ["\n".join(result_lines) for result_lines in batched(lines, lines_per_result)]


def strip_code(text: str) -> str:
    return _CODE.sub(" ", text)


def parse_citation_markers(text: str) -> list[list[str]]:
    """Return the targets of each `[2]`, `[^2]`, `[1, 2]`, `[web:2]` or `[source:ID]` marker outside code."""
    return [re.split(", ?", marker) for marker in CITATION_MARKER.findall(_JSON_KEY.sub(" ", strip_code(text)))]


def extract_citations(text: str) -> list[str]:
    """Return the distinct marker targets and URLs in `text`."""
    marker_citations = [citation for marker in parse_citation_markers(text) for citation in marker]
    return list(dict.fromkeys([*marker_citations, *map(_normalize_url, URL.findall(strip_code(text)))]))


def escape_subscripts(text: str, sources: RetrievedSources) -> str:
    """Rewrite `integer[24]` as `integer(24)`. `Paris[1]` has the same form, and stays a marker if `sources` has it."""

    def escape_match(match: re.Match[str]) -> str:
        is_citation = all(map(sources.has_citation, re.findall(r"\d+", match[0])))
        return match[0] if is_citation else match[0].replace("[", "(").replace("]", ")")

    return _SUBSCRIPTS.sub(escape_match, text)


def find_fabricated_citations(text: str, sources: RetrievedSources) -> list[str]:
    """Return the unambiguous citations in `text` that are not in `sources`.

    `[4, 8]` may be a list, `[key:value]` a template, and a URL a recommendation, so these are ignored.
    """
    parsed_markers = parse_citation_markers(escape_subscripts(text, sources))
    unambiguous_citations = (
        marker[0] for marker in parsed_markers if len(marker) == 1 and marker[0].split(":")[-1].isdigit()
    )
    return [citation for citation in unambiguous_citations if not sources.has_citation(citation)]


def _normalize_url(url: str) -> str:
    return url.partition("#")[0].rstrip(".,;:!?)'*_/\u3002")
