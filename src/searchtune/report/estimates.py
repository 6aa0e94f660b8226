"""The text of a dry run's and a pilot's estimates."""

from searchtune.report.text import format_dollars, pad_cells
from searchtune.types import Row

_LABEL_COLUMN_COUNT = 3


def format_usage_lines(usage: list[Row]) -> list[str]:
    """Free searches are omitted, so that the table fits on one screen."""
    rows = [row for row in usage if row["role"] != "search" or row["dollars"] != 0]
    amounts = [row["dollars"] for row in rows]
    table = [
        ["Stage", "Role", "Model or service", "Calls", "Tokens in", "Tokens out", "Dollars"],
        *(
            [
                *(row[name] for name in ("stage", "role", "service")),
                *(f"{row[name]:,}" for name in ("calls", "input_tokens", "output_tokens")),
                format_dollars(row["dollars"]),
            ]
            for row in rows
        ),
        ["Total", *[""] * 5, format_dollars(None if None in amounts else sum(amounts))],
    ]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(pad_cells(cells, widths, _LABEL_COLUMN_COUNT)) for cells in table]
    if unpriced_services := dict.fromkeys(row["service"] for row in rows if row["dollars"] is None):
        lines.append(f"No price is known for {', '.join(unpriced_services)}; set `grading.prices` or `search.price`.")
    return ["Estimated usage, without hidden reasoning:", *lines]


def format_recipient_lines(recipients: dict[str, list[str]]) -> list[str]:
    if not recipients:
        return ["Your text is sent nowhere."]
    return ["Your text is sent to:", *(f"  {address}, as {', '.join(roles)}" for address, roles in recipients.items())]


def format_memory_lines(memory: dict[str, list[Row]], itemize: bool) -> list[str]:
    lines = []
    for stage, allocations in memory.items():
        if not allocations:
            lines.append(f"Memory of {stage}: no model is held here")
        for device in dict.fromkeys(allocation["where"] for allocation in allocations):
            device_allocations = [allocation for allocation in allocations if allocation["where"] == device]
            total = sum(allocation["gigabytes"] for allocation in device_allocations)
            lines.append(f"Memory of {stage}, on {device}: about {total:,.1f} GB")
            if itemize:
                lines += [
                    f"  {allocation['gigabytes']:8,.1f}  {allocation['what']}" for allocation in device_allocations
                ]
    return lines


def format_projection_lines(stages: dict[str, Row]) -> list[str]:
    fields = ("seconds", "dollars", "projected_seconds", "projected_dollars")
    columns = {name: [stage[name] for stage in stages.values()] for name in fields}
    total: Row = {name: None if None in values else sum(values) for name, values in columns.items()}
    return [
        f"{'':12}{'The pilot':>22}{'The whole run, roughly':>26}",
        *(
            f"{name:12}{row['seconds']:10,.0f} s{format_dollars(row['dollars']):>10}"
            f"{row['projected_seconds'] / 3600:14,.2f} h{format_dollars(row['projected_dollars']):>10}"
            for name, row in (stages | {"total": total}).items()
        ),
    ]
