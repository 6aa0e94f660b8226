"""Locating a model's directory and reading searchtune's metadata in it, without loading weights.

A directory contains full weights, a LoRA adapter that names its base model, or the paths of weights hosted by Tinker.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from searchtune.settings.agent import AgentSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, check_format_version, write_text

FORMAT_VERSION = 1
AGENT_FILE = "searchtune.json"
TRAINED_QUESTIONS_FILE = "trained_questions.json"
ADAPTER_FILE = "adapter_config.json"
_METADATA_FILES = ("*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt")
ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
_WEIGHT_FILES = ("model*.safetensors", ADAPTER_WEIGHTS_FILE)


@dataclass(frozen=True)
class ModelDirectory:
    path: Path
    hub_id: str | None = None
    with_weights: bool = True

    @classmethod
    def find(cls, model: PathLike, with_weights: bool = True, allow_preference: bool = False) -> "ModelDirectory":
        """`model` is a model directory, the `--out` of a stage or run, or a hub id.

        Weights are downloaded only if `with_weights` is set. A preference model is rejected unless `allow_preference`
        is set.
        """
        path, hub_id = Path(model).expanduser(), None
        if not path.exists():
            path, hub_id = _download_snapshot(str(model), with_weights), str(model)
        stage = "preference" if allow_preference else "rl"
        for candidate_path in (path, path / "model", path / stage / "model"):
            model_directory = cls(candidate_path, hub_id, with_weights)
            has_config = model_directory.adapter_config or (model_directory.path / "config.json").is_file()
            # Require safetensors, because peft would fall back to a pickle.
            weight_files = model_directory.path.glob(
                ADAPTER_WEIGHTS_FILE if model_directory.adapter_config else "*.safetensors"
            )
            if has_config and (model_directory.tinker_checkpoint or any(weight_files) or (hub_id and not with_weights)):
                if model_directory.is_preference_model and not allow_preference:
                    raise InputError(f"{model}: is a preference model, which scores replies and cannot generate them")
                return model_directory
        raise InputError(f"{model}: contains no complete model (config.json and .safetensors weights, or an adapter)")

    @property
    def name(self) -> str:
        """The identifier by which an adapter or a server refers to this model."""
        return self.hub_id or str(self.path.resolve())

    @property
    def metadata(self) -> Row:
        metadata = self._read_json(AGENT_FILE)
        if metadata:
            check_format_version(self.path / AGENT_FILE, metadata, FORMAT_VERSION)
        return metadata

    @property
    def adapter_config(self) -> Row:
        """The contents of peft's adapter_config.json; empty for full weights."""
        adapter = self._read_json(ADAPTER_FILE)
        # Other peft types import modules or load further models that this file names.
        if adapter.get("peft_type", "LORA") != "LORA" or adapter.get("megatron_config"):
            raise InputError(f"{self.path / ADAPTER_FILE}: only plain LoRA adapters are loaded; merge this one first")
        return adapter

    @property
    def tinker_checkpoint(self) -> Row:
        """The base model and checkpoint paths at Tinker; empty if the weights are local."""
        return dict(self.metadata.get("tinker", {}))

    @property
    def is_preference_model(self) -> bool:
        return self.metadata.get("head") == "preference"

    def get_base(self) -> "ModelDirectory":
        """Return the adapter's base model, or `self` if this is not an adapter."""
        if not self.adapter_config:
            return self
        try:
            base = ModelDirectory.find(
                self.adapter_config.get("base_model_name_or_path") or "(none)", self.with_weights, allow_preference=True
            )
        except InputError as error:
            raise InputError(f"{self.path / ADAPTER_FILE}: `base_model_name_or_path` is {error}") from None
        if self.with_weights and self.metadata.get("base_weights") not in (None, base.compute_fingerprint()):
            raise InputError(f"{self.path}: its base model, {base.name}, has changed since the adapter was trained")
        return base

    def load_agent_settings(self) -> AgentSettings:
        return AgentSettings.parse(self.metadata.get("agent", {}), str(self.path / AGENT_FILE))

    def save_agent_settings(self, agent: AgentSettings, **metadata: object) -> None:
        record = {"format_version": FORMAT_VERSION, "agent": agent.dump_all()} | metadata
        (self.path / AGENT_FILE).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    def load_trained_questions(self) -> set[str]:
        """Return the key of every question that this model, or a model it was initialized from, was trained on."""
        if record := self._read_json(TRAINED_QUESTIONS_FILE):
            check_format_version(self.path / TRAINED_QUESTIONS_FILE, record, FORMAT_VERSION)
        return set(record.get("keys", []))

    def save_trained_questions(self, keys: set[str]) -> None:
        if keys:
            write_text(
                self.path / TRAINED_QUESTIONS_FILE, json.dumps({"format_version": FORMAT_VERSION, "keys": sorted(keys)})
            )

    def compute_fingerprint(self) -> str:
        """Hash 256 blocks of each weight file, since the files can total hundreds of gigabytes."""
        if self.tinker_checkpoint or (self.hub_id and not self.with_weights):
            return str(self.tinker_checkpoint.get("state", self.hub_id))
        digest = hashlib.sha256()
        for path in sorted(self.path.glob("*.safetensors")):
            size = path.stat().st_size
            with path.open("rb") as file:
                for offset in range(0, size, size // 256 + 1):
                    file.seek(offset)
                    digest.update(file.read(4096))
        return digest.hexdigest()[:16]

    def _read_json(self, name: str) -> Row:
        file = self.path / name
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else {}
        except (ValueError, TypeError) as error:
            raise InputError(f"{file}: not a JSON object ({error})") from None


@cache
def _download_snapshot(model: str, with_weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(model, allow_patterns=[*_METADATA_FILES, *(_WEIGHT_FILES if with_weights else ())])
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"{model}: not a directory, and not a model that can be downloaded from the hub ({cause})"
        ) from None
