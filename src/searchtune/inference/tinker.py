"""Sampling and scoring at Tinker. The SDK reads TINKER_API_KEY and TINKER_BASE_URL, and handles retries."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import tinker
from tinker.auth import get_tinker_token

from searchtune.inference.tinker_billing import TinkerMeter
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.types import Completion, SampleRequest, TokenSequence, Usage
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.http import redact_secrets
from searchtune.utils.logging import logger


def _redact_key(text: str) -> str:
    return redact_secrets(text, (get_tinker_token() or "").strip())


class _RedactingHandler(logging.Handler):
    """Forwards the SDK's log records, which quote the server's errors, to searchtune's logger."""

    def emit(self, record: logging.LogRecord) -> None:
        logger.log(record.levelno, f"Tinker: {_redact_key(self.format(record))}")


_sdk_logger = logging.getLogger("tinker")
_sdk_logger.addHandler(_RedactingHandler())
_sdk_logger.propagate = False


@contextmanager
def translate_tinker_errors() -> Iterator[None]:
    try:
        yield
    except (tinker.TinkerError, ValueError) as error:
        if isinstance(error, InputError):
            raise
        raise RunError(f"Tinker: {_redact_key(str(error))}") from None


def get_service_client() -> Any:
    return _create_service_client(os.environ.get("TINKER_BASE_URL"))


def create_rest_client() -> Any:
    return tinker.RestClient()


@cache
def _create_service_client(base_url: str | None) -> Any:
    return tinker.ServiceClient(base_url=base_url)


def delete_checkpoint(path: str) -> None:
    try:
        create_rest_client().delete_checkpoint_from_tinker_path(path).result()
    except (tinker.TinkerError, ValueError) as error:
        logger.warning(f"Could not delete the Tinker checkpoint {path} ({type(error).__name__})")


def get_base_model(model_directory: ModelDirectory) -> str:
    """Return Tinker's name for the model in `model_directory`, or for the base that it was trained from."""
    if model_directory.tinker_checkpoint:
        return str(model_directory.tinker_checkpoint["base_model"])
    with translate_tinker_errors():
        supported_models = [
            model.model_name for model in create_rest_client().get_server_capabilities().result().supported_models
        ]
    if model_directory.name not in supported_models:
        raise InputError(f"Tinker does not offer {model_directory.name}. It has: {', '.join(supported_models)}")
    return model_directory.name


class TinkerSampler:
    def __init__(self, model_config: ModelConfig, account: BillingAccount) -> None:
        self.context_tokens = model_config.context_tokens
        self.client: Any = None
        """A fixed snapshot of the weights."""
        self._model_config = model_config
        self._base_model = get_base_model(model_config.directory)
        self._meter = TinkerMeter(self._base_model, account, training=False)

    def create_client(self) -> "TinkerSampler":
        """Create a sampling client for the model's hosted checkpoint, or for the base model if it has none."""
        model_directory = self._model_config.directory
        weights = (
            {"model_path": model_directory.tinker_checkpoint["sampler"]}
            if model_directory.tinker_checkpoint
            else {"base_model": self._base_model}
        )
        with translate_tinker_errors():
            self.client = get_service_client().create_sampling_client(**weights).result()
        return self

    async def sample(self, request: SampleRequest) -> Completion:
        parameters = tinker.SamplingParams(
            max_tokens=request.max_tokens,
            temperature=request.temperature,
            seed=request.seed % 2**31,
            stop=sorted(self._model_config.chat.stop_ids),
        )
        async with self._meter.charge_sampling(Usage(len(request.prompt), request.max_tokens)) as record_usage:
            with translate_tinker_errors():
                reply = await self.client.sample(tinker.ModelInput.from_ints(request.prompt), 1, parameters)
            [sequence] = reply.sequences
            record_usage(Usage(len(request.prompt), len(sequence.tokens), reply.prompt_cache_hit_tokens))
        if not sequence.tokens or len(sequence.logprobs or ()) != len(sequence.tokens):
            raise RunError("Tinker: a sample lacks its tokens or their log-probabilities")
        return Completion(list(sequence.tokens), list(sequence.logprobs))

    def compute_logprobs(self, episodes: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        # The SDK scores a sequence by sampling one token after it.
        usage = Usage(sum(len(episode.ids) for episode in episodes), len(episodes))
        with self._meter.charge_scoring(usage), translate_tinker_errors():
            futures = [self.client.compute_logprobs(tinker.ModelInput.from_ints(episode.ids)) for episode in episodes]
            logprob_rows = [future.result() for future in futures]
        # Indexed from the end, since some servers omit the first token's None.
        return [
            [row[index - len(episode.ids)] for index in episode.completion_indices]
            for episode, row in zip(episodes, logprob_rows, strict=True)
        ]
