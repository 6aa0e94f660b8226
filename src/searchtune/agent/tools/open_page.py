"""The `open_page` tool: reads more of a result retrieved earlier in the episode. It accepts no other URL."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from searchtune.agent.tools.base import InvalidCallError, RetrievedSource, ToolOutput, build_tool_schema
from searchtune.search.base import Search, SupportsPages
from searchtune.search.excerpt import estimate_token_count
from searchtune.settings.agent import AgentSettings
from searchtune.types import SearchResult, Task, ToolSchema

OPEN_PAGE_NAME = "open_page"
MAX_PAGE_CHARS = 200_000
_IDENTIFIER_LABELS = {"rank": "number", "url": "URL", "id": "id", "title": "title"}
_WORD = re.compile(r"\S{1,40} ?")  # or 40 characters of a script without spaces
_SENTENCE = re.compile(r"[^.!?\u3002]{12,}")
_EXCERPT_SUFFIX_CHARS = 60


@runtime_checkable
class _SupportsPassageLookup(Protocol):
    def get(self, passage_id: str, /) -> SearchResult | None: ...


@dataclass(frozen=True)
class PageTool:
    backend: Search
    settings: AgentSettings

    @property
    def schema(self) -> ToolSchema:
        return build_page_schema(self.settings)

    async def call(self, arguments: dict[str, Any], task: Task, sources: Sequence[RetrievedSource] = ()) -> ToolOutput:
        source = self._resolve_source(arguments.get("result"), sources)
        text = await self._read_page_text(source.hit.result, task)
        offsets = compute_part_offsets(text, self.settings.page_tokens)
        part = arguments.get("part")
        if part is None:  # default to the part in which the excerpt ended
            suffix = source.get_field("text").strip("… ").rpartition(" … ")[2][-_EXCERPT_SUFFIX_CHARS:]
            part = bisect_right(offsets, text.find(suffix) + len(suffix) if suffix in text else 0)
        if type(part) is not int or not 1 <= part <= len(offsets):
            raise InvalidCallError(f"part must be from 1 to {len(offsets)}")
        start = offsets[part - 1]
        end = offsets[part] if part < len(offsets) else len(text)
        return ToolOutput(f"{source.get_field('title')} (part {part} of {len(offsets)}): {text[start:end]}".strip())

    def _resolve_source(self, identifier: object, sources: Sequence[RetrievedSource]) -> RetrievedSource:
        """If several sources match, such as passages with one title, return the best of the latest search."""
        key = _collapse_whitespace(str(identifier)).strip("[]").casefold()
        field_names = _get_identifier_fields(self.settings)
        if identifier and key:
            for field_name in field_names:
                if matches := [
                    source for source in sources if source.get_field(field_name).strip("[]").casefold() == key
                ]:
                    return max(matches, key=lambda source: source.call_number)
        label = _IDENTIFIER_LABELS[field_names[0]]
        raise InvalidCallError(f"result must be the {label} of a result that you were shown")

    async def _read_page_text(self, result: SearchResult, task: Task) -> str:
        """Read the page without `task.hidden_ids`. If the backend cannot look those up, fall back to `result.text`."""
        backend = self.backend
        text = ""
        can_redact = isinstance(backend, _SupportsPassageLookup) or not task.hidden_ids
        if can_redact and isinstance(backend, SupportsPages):
            text = _collapse_whitespace(await backend.page(result))
        if text and isinstance(backend, _SupportsPassageLookup):
            for passage_id in task.hidden_ids:
                if passage := backend.get(passage_id):
                    text = _remove_passage(text, _collapse_whitespace(passage.text))
        return _collapse_whitespace(text or result.text)[:MAX_PAGE_CHARS]


def build_page_schema(settings: AgentSettings) -> ToolSchema:
    label = _IDENTIFIER_LABELS[_get_identifier_fields(settings)[0]]
    properties = {
        "result": {"type": "string", "description": f"Its {label}."},
        "part": {"type": "integer", "description": "Leave out to read on from what was shown."},
    }
    parameters = {"properties": properties, "required": ["result"]}
    return build_tool_schema(OPEN_PAGE_NAME, "Read more of a search result.", parameters)


def compute_part_offsets(text: str, part_tokens: int) -> list[int]:
    """Return the start offsets that split `text` at word boundaries into parts of about `part_tokens`."""
    offsets = [0]
    token_count = 0
    for word in _WORD.finditer(text):
        word_tokens = estimate_token_count(word[0])
        if token_count and token_count + word_tokens > part_tokens:
            offsets.append(word.start())
            token_count = 0
        token_count += word_tokens
    return offsets


def _get_identifier_fields(settings: AgentSettings) -> list[str]:
    """The policy can identify a result only by the fields that `result_template` shows."""
    return [name for name in _IDENTIFIER_LABELS if f"{{{name}}}" in settings.result_template] or ["rank"]


def _remove_passage(page_text: str, passage_text: str) -> str:
    """Remove `passage_text`, sentence by sentence if the page does not contain it verbatim."""
    fragments = [passage_text] if passage_text in page_text else _SENTENCE.findall(passage_text)
    for fragment in fragments:
        page_text = page_text.replace(fragment.strip(), "")
    return page_text


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())
