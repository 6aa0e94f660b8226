"""The `export` command: writes a standalone model directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from searchtune.agent import manifest
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.inference import AgentExportSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, write_atomically, write_json
from searchtune.utils.logging import logger
from searchtune.utils.plugins import check_installed


def export(model: PathLike, out: PathLike, **settings: Any) -> Path:
    """Write a model directory with any adapter merged in, and with the agent's prompt and tools in `agent.json`.

    For a model trained at Tinker, write its adapter, which a second `export` merges.
    `settings` are the fields of `AgentExportSettings`.
    """
    export_settings = AgentExportSettings.parse(settings)
    try:
        model_directory = ModelDirectory.find(model)
    except InputError:  # a run directory can contain both a policy and a preference model; the policy comes first
        model_directory = ModelDirectory.find(model, allow_preference=True)
    agent_settings = model_directory.load_agent_settings()
    agent_manifest = None
    if not model_directory.is_preference_model:
        agent_settings = export_settings.agent.apply_defaults(agent_settings)
        agent_manifest = manifest.build_agent_manifest(agent_settings)
    with create_output_directory(out) as staging_directory:
        if model_directory.tinker_checkpoint:
            _fetch_tinker_adapter(model_directory, agent_settings, staging_directory)
        else:
            from searchtune.models.export import export_model

            export_model(model_directory, agent_settings, staging_directory, export_settings.precision)
        ModelDirectory(staging_directory).save_trained_questions(model_directory.load_trained_questions())
        if agent_manifest:
            write_json(staging_directory / manifest.AGENT_MANIFEST_FILE, agent_manifest)
    return Path(out)


def require_local_weights(model_directory: ModelDirectory, model: PathLike) -> None:
    if model_directory.tinker_checkpoint:
        raise InputError(f"{model}: the weights are hosted on Tinker; fetch them with `searchtune export`")


def _fetch_tinker_adapter(model_directory: ModelDirectory, agent: AgentSettings, output_directory: Path) -> None:
    """The adapter is not merged, since its base model may not fit on this machine."""
    check_installed("tinker", "tinker")
    from searchtune.inference.tinker_download import download_adapter
    from searchtune.models.config import ModelConfig
    from searchtune.models.tinker_adapter import convert_adapter

    checkpoint = model_directory.tinker_checkpoint
    model_config = ModelConfig(model_directory, agent)
    logger.info(f"Fetching the LoRA adapter for {checkpoint['base_model']}. To merge it, run `export` on the output")
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output_directory) as download_directory:  # /tmp may be too small
        download_adapter(checkpoint["state"], Path(download_directory))
        convert_adapter(Path(download_directory), model_config, output_directory)


@contextmanager
def create_output_directory(output_directory: PathLike) -> Iterator[Path]:
    """Yield a staging path, which is renamed to `output_directory` on success."""
    target = Path(output_directory).resolve()
    with write_atomically(target) as staging_directory:  # locks `target` against concurrent jobs
        if target.is_file() or any(target.glob("*")):
            raise InputError(f"{output_directory}: is not empty; choose another --out")
        yield staging_directory
