"""The `data pairs` command: converts preference pairs, and optionally filters them by judge agreement."""

from collections import Counter
from pathlib import Path
from typing import Any

from searchtune.commands.output_file import OutputFile, get_ledger_path
from searchtune.data.pairs import ACCEPTED, UNJUDGED, JudgeEnsemble, read_pairs, serialize_pair
from searchtune.models.client import Services
from searchtune.rewards.graders.judge import Judge
from searchtune.settings.grading import PairSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.files import PathLike
from searchtune.utils.logging import logger, run_with_progress


def pairs(file: PathLike, out: PathLike, **settings: Any) -> Row:
    """Write pairs as {prompt, a, b, label}. Returns the `counts` by outcome and the `spending`. See `PairSettings`."""
    return _write_pairs(Path(file), out, PairSettings.parse(settings))


def _write_pairs(pairs_file: Path, output_file: PathLike, settings: PairSettings) -> Row:
    judge_models = list(dict.fromkeys(settings.judges))
    required_votes = settings.agree or len(judge_models)
    if required_votes > len(judge_models):
        raise InputError(f"`agree` is {required_votes}, but there are {len(judge_models)} different `judges`")
    input_pairs = read_pairs(pairs_file, require_labels=bool(judge_models))
    services = Services(settings, get_ledger_path(output_file), settings.runtime)
    judges = [Judge(services.client(model)) for model in judge_models]
    ensemble = JudgeEnsemble(judges, required_votes)
    output = OutputFile(output_file, ["pairs", input_pairs, [judge.client.name for judge in judges], required_votes])

    with output.acquire_lock():
        outcomes = run_with_progress("pairs", ensemble.review_pair, input_pairs, settings.runtime.get_concurrency())
        if error_message := ensemble.describe_failed_judge():
            raise RunError(f"{error_message}; fix that, and run the same command to resume")
        output.write_rows(
            serialize_pair(pair) for pair, outcome in zip(input_pairs, outcomes, strict=True) if outcome == ACCEPTED
        )
    counts = Counter(outcomes)
    if counts[UNJUDGED]:
        logger.warning(f"A judge failed on {counts[UNJUDGED]:,} pairs; run the same command to retry them")
    return {"counts": {"read": len(input_pairs), ACCEPTED: 0} | counts, "spending": services.ledger.get_totals()}
