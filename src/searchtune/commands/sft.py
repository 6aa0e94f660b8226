"""The `sft` command. It validates every input before it imports torch."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from searchtune.agent.tools.toolbox import Toolbox
from searchtune.commands.launch import distributed_command
from searchtune.commands.loaders.result_format import load_result_format
from searchtune.commands.training_stage import open_training_stage, record_trained_questions
from searchtune.data.conversations import PAIR_FIELD, Transcript, infer_agent_settings, read_conversations
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import SftSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.logging import logger

RAG_DIRECTORY = "rag"


@distributed_command
def sft(model: PathLike, data: PathLike, out: PathLike, **settings: Any) -> Path:
    """Fine-tune on `messages` JSONL, and return the model directory. `settings` are the fields of `SftSettings`.

    With `rag_baseline`, the control model is written to `out`/rag/model.
    """
    output_directory = Path(out)
    sft_settings = SftSettings.parse(settings)
    transcripts = read_conversations(Path(data))
    initial_model = ModelDirectory.find(model, sft_settings.runtime.needs_weights)
    agent_settings = sft_settings.agent.apply_defaults(
        infer_agent_settings(transcripts), initial_model.load_agent_settings(), load_result_format(output_directory)
    )
    sft_settings = sft_settings.model_copy(update={"agent": agent_settings})
    if sft_settings.rag_baseline and agent_settings.search_first:
        raise InputError("`agent.search_first` already trains a RAG model, so unset `rag_baseline`")

    train_model = partial(_train_model, initial_model, transcripts, {"model": str(model), "data": str(data)})
    model_directory = train_model(output_directory, sft_settings)
    if sft_settings.rag_baseline:
        rag_directory = train_model(
            output_directory / RAG_DIRECTORY, _derive_rag_settings(sft_settings, output_directory)
        )
        logger.info(f"The RAG baseline is in {rag_directory}")
    return model_directory


def _derive_rag_settings(settings: SftSettings, output_directory: Path) -> SftSettings:
    """Both models share one ledger, so that the spending cap covers the whole command."""
    ledger = str(settings.grading.get_ledger_directory(output_directory))
    agent = settings.agent.model_copy(update={"search_first": True})
    grading = settings.grading.model_copy(update={"ledger": ledger})
    return settings.model_copy(update={"agent": agent, "grading": grading, "rag_baseline": False})


def _train_model(
    initial_model: ModelDirectory,
    transcripts: Sequence[Transcript],
    inputs: dict[str, str],
    output_directory: Path,
    settings: SftSettings,
) -> Path:
    tool_schemas = Toolbox(settings.agent).schemas
    examples = [transcript.apply_agent_settings(settings.agent, tool_schemas) for transcript in transcripts]

    fingerprints = {
        "model": initial_model.compute_fingerprint(),
        "data": compute_fingerprint(
            [(transcript.messages, transcript.tools, transcript.budget) for transcript in transcripts]
        ),
    }
    pair_ids = [str(transcript.extra.get(PAIR_FIELD) or "") for transcript in transcripts]
    if any(pair_ids):
        fingerprints["pairs"] = compute_fingerprint(pair_ids)
    config = {"stage": "sft", "inputs": inputs, "fingerprints": fingerprints}
    with open_training_stage(config, initial_model, output_directory, settings) as stage:
        if stage.needs_training:
            from searchtune.training.sft import train_sft

            conversations = (transcript.messages for transcript in transcripts)
            record_trained_questions(initial_model, conversations, output_directory)
            train_sft(initial_model, examples, output_directory, settings, pair_ids)
        return stage.publish_model()
