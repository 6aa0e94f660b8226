"""The search tool: validates a query, calls the backend and renders excerpts of the results."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from searchtune.agent.tools.base import Hit, InvalidCallError, RetrievedSource, ToolOutput, build_tool_schema
from searchtune.search.base import Search
from searchtune.search.excerpt import ELLIPSIS, POINTER_TOKENS, estimate_token_count, has_all_terms, select_excerpts
from searchtune.settings.agent import AgentSettings
from searchtune.types import SearchResult, Task, ToolSchema

NO_RESULTS = "No results."
RANK_POINTER = "(same as [{rank}])"
POINTER = "(shown above)"
_PLACEHOLDER = re.compile(r"\{(rank|id|title|url|text)\}")


def build_search_schema(settings: AgentSettings) -> ToolSchema:
    parameters = {"properties": {"query": {"type": "string"}}, "required": ["query"]}
    return build_tool_schema(settings.tool_name, settings.tool_description, parameters)


@dataclass(frozen=True)
class SearchTool:
    backend: Search
    settings: AgentSettings

    @property
    def schema(self) -> ToolSchema:
        return build_search_schema(self.settings)

    async def call(self, arguments: dict[str, Any], task: Task, sources: Sequence[RetrievedSource] = ()) -> ToolOutput:
        settings = self.settings
        query = arguments.get("query")
        if not isinstance(query, str) or not query.strip():
            raise InvalidCallError("query must be some text")
        if len(query) > settings.query_chars:
            raise InvalidCallError(f"query must be at most {settings.query_chars} characters")
        hidden_ids = set(task.hidden_ids)
        results = await self.backend.search(query, settings.results + len(hidden_ids))
        visible_results = [result for result in results if result.id not in hidden_ids][: settings.results]
        hits = self._build_hits(visible_results, query, [] if settings.call_tokens is None else sources)
        has_notice = settings.partial_match_notice and not any(has_all_terms(hit.result, query) for hit in hits)
        render_hits = partial(self._render_hits, hits, f" {settings.partial_match_notice}" if has_notice else "")
        return ToolOutput(render_hits(1), hits, render_hits)

    def _build_hits(self, results: list[SearchResult], query: str, sources: Sequence[RetrievedSource]) -> list[Hit]:
        shown_indices = [index for index, result in enumerate(results) if _find_earlier_rank(result, sources)]
        excerpts = select_excerpts(results, query, self.settings, shown_indices)
        return [
            Hit(result, excerpt.text, _find_earlier_rank(excerpt, sources))
            for result, excerpt in zip(results, excerpts, strict=True)
        ]

    def _render_hits(self, hits: Sequence[Hit], suffix: str, first_rank: int) -> str:
        """`suffix` stays on the last line, since graders split the text into results by lines."""
        lines = (self._render_source(RetrievedSource(rank, 0, hit)) for rank, hit in enumerate(hits, first_rank))
        return "\n".join(lines) + suffix if hits else NO_RESULTS

    def _render_source(self, source: RetrievedSource) -> str:
        template = self.settings.result_template
        if first_rank := source.hit.first_rank:
            template = template.replace("{text}", get_pointer_template(self.settings).format(rank=first_rank))
        return _PLACEHOLDER.sub(lambda match: source.get_field(match[1]), template)


def get_pointer_template(settings: AgentSettings) -> str:
    return RANK_POINTER if "{rank}" in settings.result_template else POINTER


def _find_earlier_rank(excerpt: SearchResult, sources: Sequence[RetrievedSource]) -> int | None:
    """Return the rank of the first source that showed all of `excerpt`, unless a pointer would be no shorter."""
    rank = find_showing_rank(excerpt.id, excerpt.text, sources)
    return rank if rank and estimate_token_count(excerpt.text) > POINTER_TOKENS else None


def find_showing_rank(passage_id: str, text: str, sources: Sequence[RetrievedSource]) -> int | None:
    """Return the rank of the first source that shows all of `text`, an excerpt of the passage."""
    segments = [segment.strip() for segment in text.split(ELLIPSIS)]
    for source in sources:
        if source.hit.result.id == passage_id and all(segment in source.hit.excerpt_text for segment in segments):
            return source.rank
    return None
