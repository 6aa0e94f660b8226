"""The protocols that a search backend implements."""

from typing import Protocol, runtime_checkable

from searchtune.types import SearchResult


class Search(Protocol):
    @property
    def name(self) -> str:
        """Identifies the corpus and retriever in reports. A run resumes only if it is unchanged."""

    async def search(self, query: str, count: int) -> list[SearchResult]:
        """Return the top `count` passages, best first. Raise on failure: an empty list means that nothing matched."""


@runtime_checkable
class SupportsPages(Protocol):
    """A backend that can supply more text than its results contain, for `open_page`."""

    async def page(self, result: SearchResult) -> str:
        """Return the text of the page or document that contains `result`, or "" if it is unavailable."""
