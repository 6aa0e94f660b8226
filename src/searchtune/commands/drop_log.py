"""The log of what a `data` command dropped, with the rule that dropped each item."""

from pathlib import Path

from searchtune.commands.output_file import OutputFile
from searchtune.types import Row
from searchtune.utils.files import PathLike
from searchtune.utils.logging import logger


def write_drop_log(output_file: PathLike, rows: list[Row]) -> None:
    """Write `rows` to NAME.dropped.jsonl beside `output_file`, replacing the log of any earlier run."""
    path = Path(output_file).with_name(f"{Path(output_file).stem}.dropped.jsonl")
    OutputFile(path, "drop log").write_rows(rows)
    if rows:
        logger.info(f"{path} lists {len(rows):,} dropped items, each with its rule")
