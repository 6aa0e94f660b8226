"""The `preference` commands: train, score and serve."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from searchtune.commands.launch import distributed_command
from searchtune.commands.loaders.preference import PreferenceModelLoader
from searchtune.commands.loaders.result_format import load_result_format
from searchtune.commands.output_file import OutputFile
from searchtune.commands.training_stage import open_training_stage
from searchtune.data.pairs import read_pairs, serialize_pair
from searchtune.data.tasks import split_holdout
from searchtune.evals.preference import compute_preference_metrics
from searchtune.models.directory import ModelDirectory
from searchtune.settings.preference import PreferenceSettings, ScoreSettings, ServeScoresSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Pair, Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint, write_text
from searchtune.utils.logging import logger
from searchtune.utils.plugins import check_installed
from searchtune.utils.run_directory import FORMAT_VERSION

_SUMMARY_FILE = "summary.json"


@distributed_command
def train_preference(
    model: PathLike, pairs: PathLike, out: PathLike, eval_pairs: PathLike | None = None, **settings: Any
) -> Row:
    """Train a preference model, and return `summary.json`. `settings` are the fields of `PreferenceSettings`."""
    output_directory = Path(out)
    train_settings = PreferenceSettings.parse(settings)
    all_pairs = read_pairs(Path(pairs), require_labels=True)
    train_pairs = [pair for pair in all_pairs if pair.label != "tie" and pair.a != pair.b]
    tie_count = len(all_pairs) - len(train_pairs)
    if not train_pairs:
        raise InputError(f"{pairs}: every pair is a tie")
    if eval_pairs:
        validation_pairs = read_pairs(Path(eval_pairs), require_labels=True)
    else:
        train_pairs, validation_pairs = split_holdout(train_pairs, train_settings.holdout)
    initial_model = ModelDirectory.find(model, train_settings.runtime.needs_weights, allow_preference=True)
    agent_settings = train_settings.agent.apply_defaults(
        initial_model.load_agent_settings(), load_result_format(output_directory)
    )
    train_settings = train_settings.model_copy(update={"agent": agent_settings})

    config = {
        "stage": "preference",
        "inputs": {"model": str(model), "pairs": str(pairs), "eval_pairs": str(eval_pairs or "")},
        "fingerprints": {"model": initial_model.compute_fingerprint(), "pairs": compute_fingerprint(train_pairs)},
    }
    with open_training_stage(config, initial_model, output_directory, train_settings) as stage:
        if stage.needs_training:
            from searchtune.training.reward_model import train_reward_model

            logger.info(
                f"{len(train_pairs):,} pairs to train on, {len(validation_pairs):,} held out, "
                f"{tie_count:,} ties dropped"
            )
            train_reward_model(initial_model, train_pairs, output_directory, train_settings)
        stage.publish_model()
        counts = {"trained_pairs": len(train_pairs), "ties": tie_count}
        _write_summary(output_directory, train_settings.runtime, validation_pairs, counts)
    return dict(json.loads((output_directory / _SUMMARY_FILE).read_bytes()))


@distributed_command
def score_pairs(model: PathLike, pairs: PathLike, out: PathLike, **settings: Any) -> Row:
    """Write each pair with `p`, the probability that `a` is preferred. Returns the counts, and the agreement with any
    labels. `settings` are the fields of `ScoreSettings`."""
    score_settings = ScoreSettings.parse(settings)
    all_pairs = read_pairs(Path(pairs), require_labels=False)
    source = PreferenceModelLoader(model, score_settings.runtime)
    output_file = OutputFile(out, ["preference score", all_pairs, source.model_fingerprint])
    with output_file.acquire_lock():
        scores = source.compute_probabilities(all_pairs)
        output_file.write_rows(
            serialize_pair(pair) | {"p": score} for pair, score in zip(all_pairs, scores, strict=True)
        )
    too_long_count = scores.count(None)
    return {
        "scored": len(scores) - too_long_count,
        "too_long": too_long_count,
        "agreement": compute_preference_metrics(all_pairs, scores),
    }


def serve_preference(model: PathLike, **settings: Any) -> None:
    """Serve a preference model until interrupted. `settings` are the fields of `ServeScoresSettings`."""
    serve_settings = ServeScoresSettings.parse(settings)
    for package in ("fastapi", "uvicorn"):
        check_installed(package, "serve")
    source = PreferenceModelLoader(model, serve_settings.runtime)
    from searchtune.serve import server
    from searchtune.serve.preference import create_preference_app

    with (
        server.create_listener(serve_settings.host, serve_settings.port) as listener,
        source.open_model() as preference_model,
    ):
        server.run_server(
            create_preference_app(preference_model, source.model_fingerprint, server.get_server_api_key()), listener
        )


def _write_summary(
    output_directory: Path, runtime: RuntimeSettings, validation_pairs: Sequence[Pair], counts: Row
) -> None:
    """Evaluate the trained model, unless the summary is already for the same weights and `validation_pairs`."""
    source = PreferenceModelLoader(output_directory, runtime)
    summary_file = output_directory / _SUMMARY_FILE
    metadata = {
        "format_version": FORMAT_VERSION,
        "weights": source.model_fingerprint,
        "held_out_pairs": compute_fingerprint(validation_pairs),
    }
    if summary_file.exists() and metadata.items() <= json.loads(summary_file.read_bytes()).items():
        return
    metrics = {"held_out": compute_preference_metrics(validation_pairs, source.compute_probabilities(validation_pairs))}
    write_text(summary_file, json.dumps(metadata | counts | metrics, indent=2) + "\n")
