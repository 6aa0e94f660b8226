"""Row counts of a data pipeline: input, dropped by reason, and accepted."""

from collections.abc import Iterable
from typing import Any, Self


class DroppedError(Exception):
    """A pipeline step rejected an item. The message is the drop reason in the funnel."""

    def __init__(self, reason: object, **details: Any) -> None:
        """`details` are fields for the log of dropped items."""
        super().__init__(reason)
        self.details = details


class Funnel:
    """Drop reasons are ordered as in `reasons`, followed by any others in order of first occurrence."""

    def __init__(self, reasons: Iterable[str] = ()) -> None:
        self.accepted_count = 0
        self.drop_counts = dict.fromkeys(reasons, 0)

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> Self:
        funnel = cls()
        funnel.accepted_count = row["kept"]
        funnel.drop_counts = dict(row["dropped"])
        return funnel

    @property
    def input_count(self) -> int:
        return self.accepted_count + sum(self.drop_counts.values())

    def record_accepted(self, count: int = 1) -> None:
        self.accepted_count += count

    def record_dropped(self, reason: str, count: int = 1) -> None:
        self.drop_counts[reason] = self.drop_counts.get(reason, 0) + count

    def record_outcome(self, drop_reason: str | None) -> None:
        """Record one row, which was accepted if `drop_reason` is None."""
        if drop_reason:
            self.record_dropped(drop_reason)
        else:
            self.record_accepted()

    def to_row(self) -> dict[str, Any]:
        drop_counts = {reason: count for reason, count in self.drop_counts.items() if count}
        return {"entered": self.input_count, "dropped": drop_counts, "kept": self.accepted_count}

    def format_lines(self) -> list[str]:
        drop_entries = [(f"-{count:,}", reason) for reason, count in self.drop_counts.items() if count]
        entries = [(f"{self.input_count:,}", "entered"), *drop_entries, (f"{self.accepted_count:,}", "kept")]
        width = max(len(count) for count, _ in entries)
        return [f"{count:>{width}}  {label}" for count, label in entries]


def format_titled_funnel(title: str, row: dict[str, Any]) -> str:
    return "\n  ".join([title, *Funnel.from_row(row).format_lines()])
