"""Clients for unmodified vLLM servers: sampling token ids, scoring them, and updating the served weights."""

from base64 import b64decode
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from io import BytesIO
from itertools import cycle
from json import JSONDecodeError, loads
from math import isfinite
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
from packaging.version import Version

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Completion, Row, SampleRequest, TokenSequence
from searchtune.utils.concurrency import map_concurrently, run_coroutine
from searchtune.utils.errors import InputError, RunError, ServiceError, TransientError
from searchtune.utils.http import build_auth_headers, call_with_retries, read_api_key, redact_secrets
from searchtune.utils.logging import logger

MIN_VERSION = (0, 36)  # older versions can accept an adapter without applying it
KEY_VARIABLE = "VLLM_API_KEY"
MAX_ATTEMPTS = 7
INITIAL_DELAY_SECONDS = 1.0  # the retry delays total at least 30 seconds
MAX_SAMPLE_ATTEMPTS = 4
MAX_ASSIGNMENTS = 2**16
_TOKENIZER_PROBE_COUNT = 1000
_INITIAL_WEIGHT_VERSION = "default"  # a server's weight version before the first update
# If omitted, these would come from the model's generation_config.json.
_NEUTRAL_SAMPLING_PARAMETERS = {
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
_MIN_DEFAULT_MEMORY_FRACTION = 0.92  # without --gpu-memory-utilization; it is 1.0 with the extensible KV cache
_SERVER_INFO_PATH = "/server_info?config_format=json"
_SLEEP_FLAGS = "--enable-sleep-mode and VLLM_SERVER_DEV_MODE=1"
_REQUIRED_FLAGS = {
    "/v1/load_lora_adapter": "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1",
    "/collective_rpc": "VLLM_SERVER_DEV_MODE=1",
    "/is_sleeping": _SLEEP_FLAGS,
    _SERVER_INFO_PATH: _SLEEP_FLAGS,
}


def get_server_root(address: str) -> str:
    return address.rstrip("/").removesuffix("/v1")


class VllmServer:
    def __init__(self, address: str, timeout: float) -> None:
        self.address = get_server_root(address)
        self.context_tokens = 0
        self._timeout = httpx2.Timeout(timeout, connect=10)
        self._ssl_context = httpx2.create_ssl_context()
        self._base_model_card: Row = {}
        self._model_name = ""
        self._weight_version: str | None = None
        """The version of the full weights, or None if the server has no routes to update them."""

    async def connect(self) -> None:
        version = (await self._send_request("/version", attempts=1))["version"]
        if Version(version).release < MIN_VERSION:
            raise InputError(
                f"{self.address}: runs vLLM {version}, and {'.'.join(map(str, MIN_VERSION))} or later is needed"
            )
        self._base_model_card = next(
            card for card in (await self._send_request("/v1/models"))["data"] if not card.get("parent")
        )
        self._model_name, self.context_tokens = self._base_model_card["id"], self._base_model_card["max_model_len"]
        self._weight_version = (await self._send_request("/weight_info", tolerated_status=404) or {}).get(
            "weight_version"
        )

    async def check_capabilities(
        self, base: ModelDirectory, needs_adapters: bool, needs_reload: bool, needs_sleep: bool
    ) -> None:
        """Raise `InputError` if the server was started without a flag that the run needs. It changes no state."""
        if needs_adapters:  # an existing route answers GET with 405
            await self._send_request("/v1/load_lora_adapter", tolerated_status=405)
        if self._weight_version is None and (needs_reload or not self._was_started_with(base)):
            raise InputError(
                f"{self.address}: serves {self._base_model_card['root']}, "
                f"and can load other weights only if it is started with {_REQUIRED_FLAGS['/collective_rpc']}"
            )
        # The sleep routes also answer without the flag, but then free no memory.
        if needs_sleep and not (await self._fetch_config())["model_config"]["enable_sleep_mode"]:
            raise InputError(f"{self.address}: `runtime.share_gpu` requires a server started with --enable-sleep-mode")

    async def fetch_memory_fraction(self) -> float:
        """Return the fraction of each GPU that the awake server occupies, or 0 if its cache size is set in bytes."""
        cache_config = (await self._fetch_config())["cache_config"]
        if cache_config["kv_cache_memory_bytes"]:
            return 0.0
        return float(cache_config["gpu_memory_utilization"] or _MIN_DEFAULT_MEMORY_FRACTION)

    async def check_temperature(self) -> None:
        """With `top_k` 1, a log-probability that is computed after the sampling parameters are applied is 0."""
        choice = await self._request_completion(SampleRequest(list(range(10, 20)), 4, 1.0, 0), top_k=1)
        if min(choice["logprobs"]["token_logprobs"]) < -1.0:  # a tie leaves several candidates
            raise InputError(
                f"{self.address}: reports log-probabilities from before the temperature is applied. "
                "Start it with --logprobs-mode processed_logprobs, or train at temperature 1"
            )

    async def load_weights(self, model_directory: ModelDirectory) -> None:
        weight_version = model_directory.compute_fingerprint()
        self._model_name = self._base_model_card["id"]
        if self._weight_version == weight_version or (
            self._weight_version in (None, _INITIAL_WEIGHT_VERSION) and self._was_started_with(model_directory)
        ):
            return
        await self.check_capabilities(model_directory, needs_adapters=False, needs_reload=True, needs_sleep=False)
        await self._set_weight_version("changing")  # a partially failed load is otherwise undetectable
        try:
            # This also clears the prefix cache, whose memory the reload may then borrow.
            await self._send_request("/pause?mode=wait&clear_cache=true", {})
            await self._reload_weights(model_directory)
        except BaseException:
            with suppress(RunError):  # must not replace the original error
                await self._send_request("/resume", {}, attempts=1)
            raise
        await self._send_request("/resume", {})
        await self._set_weight_version(weight_version)

    async def load_adapter(self, model_directory: ModelDirectory) -> None:
        """Each adapter gets a unique name, since the prefix cache is keyed by adapter name and path."""
        name = f"searchtune-{model_directory.compute_fingerprint()}"
        path = model_directory.path.resolve()
        has_expert_lora = bool(model_directory.adapter_config.get("target_parameters"))
        request = {
            "lora_name": name,
            "lora_path": str(path),
            "load_inplace": False,
            "is_3d_lora_weight": has_expert_lora,
        }
        await self._unload_adapter_names([name])
        await self._send_request("/v1/load_lora_adapter", request)
        self._model_name = name

    async def unload_adapters(self, parent_directory: Path) -> None:
        cards = (await self._send_request("/v1/models"))["data"]
        await self._unload_adapter_names(
            card["id"]
            for card in cards
            if card.get("parent") and Path(card["root"]).is_relative_to(parent_directory.resolve())
        )

    async def set_sleeping(self, is_sleeping: bool) -> None:
        if (await self._send_request("/is_sleeping"))["is_sleeping"] != is_sleeping:
            await self._send_request("/sleep?level=1" if is_sleeping else "/wake_up", {})

    async def sample(self, request: SampleRequest, stop_ids: Iterable[int], vocabulary_size: int) -> Completion:
        route_fields = (
            {} if request.routes_start_index is None else {"routed_experts_prompt_start": request.routes_start_index}
        )
        for attempt in range(MAX_SAMPLE_ATTEMPTS):
            choice = await self._request_completion(
                replace(request, seed=request.seed + attempt), stop_token_ids=sorted(stop_ids), **route_fields
            )
            # A padded output head can sample an id that is outside the trainer's vocabulary.
            is_usable = choice["finish_reason"] in ("stop", "length") and max(choice["token_ids"]) < vocabulary_size
            if is_usable or request.on_token_ids:
                break
        else:
            raise RunError(f"{self.address}: repeatedly aborted a request or sampled ids outside the vocabulary")
        completion = Completion(choice["token_ids"], choice["logprobs"]["token_logprobs"])
        if route_fields:
            if not choice.get("routed_experts"):
                raise InputError(f"{self.address}: reports no experts; start it with --enable-return-routed-experts")
            completion.routes = np.load(BytesIO(b64decode(choice["routed_experts"])), allow_pickle=False)
        return completion

    async def _request_completion(self, request: SampleRequest, **fields: Any) -> Row:
        body = {
            "model": self._model_name,
            "prompt": request.prompt,
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**63,
            "logprobs": 0,
            "return_token_ids": True,
            "return_weight_versions": self._weight_version is not None,
        }
        read_stream = partial(_read_completion_stream, request.on_token_ids) if request.on_token_ids else None
        reply = await self._send_request(
            "/v1/completions",
            body | _NEUTRAL_SAMPLING_PARAMETERS | fields | {"stream": bool(read_stream)},
            read_stream=read_stream,
        )
        try:
            choice: Row = reply["choices"][0]
            # The server ignores unknown request fields, so a requested output may be missing.
            is_valid = choice["finish_reason"] in ("abort", "error") or (
                len(choice["token_ids"]) == len(choice["logprobs"]["token_logprobs"]) > 0
                and all(isinstance(token, int) and token >= 0 for token in choice["token_ids"])
                and all(map(isfinite, choice["logprobs"]["token_logprobs"]))
            )
        except (TypeError, LookupError):
            is_valid = False
        if not is_valid:
            raise RunError(f"{self.address}: its reply lacks the token ids or their log-probabilities")
        if any(span["version"] != self._weight_version for span in choice.get("weight_versions") or ()):
            raise RunError(f"{self.address}: its weights have changed; it was restarted, or another job is using it")
        return choice

    def _was_started_with(self, model_directory: ModelDirectory) -> bool:
        root = self._base_model_card["root"]
        if root == model_directory.hub_id:
            return True
        return (
            Path(root).is_dir()
            and ModelDirectory(Path(root)).compute_fingerprint() == model_directory.compute_fingerprint()
        )

    async def _fetch_config(self) -> Row:
        config: Row = (await self._send_request(_SERVER_INFO_PATH))["vllm_config"]
        return config

    async def _reload_weights(self, model_directory: ModelDirectory) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(model_directory.path.resolve())}}
        try:
            await self._send_request("/collective_rpc", body, attempts=1)  # a rejected checkpoint is also a 500
        except RunError as error:
            if not model_directory.metadata.get("vision_source"):
                raise
            raise RunError(
                f"{error}\nA reload must include every parameter that the server loaded at start-up, and "
                f"{model_directory.path} has only the text model: start the server with --language-model-only"
            ) from None

    async def _set_weight_version(self, weight_version: str) -> None:
        await self._send_request("/update_weight_version", {"new_version": weight_version})
        self._weight_version = weight_version

    async def _unload_adapter_names(self, names: Iterable[str]) -> None:
        for name in names:
            await self._send_request("/v1/unload_lora_adapter", {"lora_name": name}, tolerated_status=404)

    async def _send_request(
        self,
        path: str,
        body: Row | None = None,
        tolerated_status: int = 0,
        attempts: int = MAX_ATTEMPTS,
        read_stream: Callable[[httpx2.Response], Awaitable[Row]] | None = None,
    ) -> Any:
        """Return the response's JSON, if any, or None for `tolerated_status`.

        Each request opens a connection: the cost is negligible beside generation, and it works on any event loop.
        """
        key = read_api_key(KEY_VARIABLE)

        async def send_request() -> Any:
            try:
                async with (
                    httpx2.AsyncClient(
                        verify=self._ssl_context, timeout=self._timeout, headers=build_auth_headers(key)
                    ) as client,
                    client.stream("GET" if body is None else "POST", self.address + path, json=body) as reply,
                ):
                    if read_stream and reply.is_success:
                        return await read_stream(reply)
                    await reply.aread()
                if reply.is_success:
                    return reply.json() if "json" in reply.headers.get("content-type", "") else None
            except JSONDecodeError:
                raise TransientError(f"answered {path} with invalid JSON") from None
            except httpx2.ReadTimeout:
                raise RunError(f"{self.address}: no reply to {path} in `runtime.request_seconds`") from None
            except httpx2.TransportError as error:
                raise TransientError(f"cannot be reached ({type(error).__name__})") from None
            if reply.status_code == tolerated_status:
                return None
            if reply.status_code == 401:
                raise InputError(f"{self.address}: requires an API key in {KEY_VARIABLE}")
            if reply.status_code == 404 and path in _REQUIRED_FLAGS and '"detail"' in reply.text:
                raise InputError(f"{self.address}: has no {path}; start it with {_REQUIRED_FLAGS[path]}")
            error_class = TransientError if reply.status_code >= 500 else ServiceError
            raise error_class(f"answered {path} with {reply.status_code}: {redact_secrets(reply.text, key)[:500]}")

        try:
            return await call_with_retries(send_request, attempts, INITIAL_DELAY_SECONDS)
        except ServiceError as error:  # a run cannot continue without its sampler
            raise RunError(f"{self.address}: {error}") from None


class VllmServerPool:
    def __init__(self, settings: RuntimeSettings) -> None:
        self.servers = [VllmServer(address, settings.request_seconds) for address in settings.vllm]
        self._share_gpu = settings.share_gpu
        self.run_on_servers(VllmServer.connect)

    def run_on_servers[T](self, operation: Callable[[VllmServer], Awaitable[T]]) -> list[T]:
        return map_concurrently(operation, self.servers, len(self.servers))

    def set_sleeping(self, is_sleeping: bool) -> None:
        if self._share_gpu:
            self.run_on_servers(lambda server: server.set_sleeping(is_sleeping))


class VllmSampler(VllmServerPool):
    def __init__(self, model_config: ModelConfig, settings: RuntimeSettings) -> None:
        super().__init__(settings)
        self._stop_ids = model_config.chat.stop_ids
        self._vocabulary_size = len(model_config.chat.tokenizer)
        self._server_assignments: dict[int, VllmServer] = {}
        self._server_cycle = cycle(self.servers)
        self.context_tokens = min(model_config.context_tokens, *(server.context_tokens for server in self.servers))
        if self.context_tokens < model_config.context_tokens:
            logger.warning(f"The vLLM server's --max-model-len limits episodes to {self.context_tokens} tokens")

    def load_model(self, model_directory: ModelDirectory) -> None:
        self._server_assignments.clear()
        base = model_directory.get_base()
        self.run_on_servers(lambda server: server.load_weights(base))
        if model_directory.adapter_config:
            self.run_on_servers(lambda server: server.load_adapter(model_directory))

    async def sample(self, request: SampleRequest) -> Completion:
        """Groups are assigned to servers round-robin, and stay on the server that has their prefix cached."""
        if request.episode_key not in self._server_assignments:
            if len(self._server_assignments) == MAX_ASSIGNMENTS:  # bounds memory in a long-running process
                self._server_assignments.clear()
            self._server_assignments[request.episode_key] = next(self._server_cycle)
        return await self.sample_on_server(self._server_assignments[request.episode_key], request)

    async def sample_on_server(self, server: VllmServer, request: SampleRequest) -> Completion:
        return await server.sample(request, self._stop_ids, self._vocabulary_size)


class VllmScorer(VllmServer):
    def __init__(self, address: str, settings: RuntimeSettings) -> None:
        super().__init__(address, settings.request_seconds)
        self._concurrency = settings.get_concurrency()
        run_coroutine(self.connect())

    def compute_fingerprint(self) -> str:
        return f"{self._base_model_card['root']} {self._weight_version}"

    def has_tokenizer(self, tokenizer: Any) -> bool:
        """Whether the server and `tokenizer` decode the added tokens and evenly spaced ids to the same text."""
        ids = [*range(0, len(tokenizer), len(tokenizer) // _TOKENIZER_PROBE_COUNT + 1), *tokenizer.added_tokens_decoder]
        reply = run_coroutine(
            self._send_request("/detokenize", {"model": self._model_name, "tokens": ids}, tolerated_status=400)
        )
        return bool(reply and reply.get("prompt") == tokenizer.decode(ids))

    def compute_logprobs(self, episodes: Sequence[TokenSequence], temperature: float) -> list[list[float]]:
        """Always at temperature 1: the server applies no sampling setting to a prompt."""
        return map_concurrently(self._score_episode, episodes, self._concurrency)

    async def _score_episode(self, episode: TokenSequence) -> list[float]:
        body = {"model": self._model_name, "prompt": episode.ids, "max_tokens": 1, "prompt_logprobs": 0}
        reply = await self._send_request("/v1/completions", body)
        try:
            prompt_logprobs = reply["choices"][0]["prompt_logprobs"]
            logprobs = [
                prompt_logprobs[index][str(episode.ids[index])]["logprob"] for index in episode.completion_indices
            ]
            if len(prompt_logprobs) == len(episode.ids) and all(map(isfinite, logprobs)):
                return logprobs
        except (TypeError, LookupError):
            pass
        raise RunError(f"{self.address}: its reply lacks the log-probabilities of the prompt's tokens")


async def _read_completion_stream(on_ids: Callable[[list[int]], None], reply: httpx2.Response) -> Row:
    """Join a streamed completion. It is never retried, since `on_ids` has already received part of it."""
    ids, logprobs, choice = [], [], {}
    with suppress(httpx2.TransportError, LookupError, TypeError, ValueError):
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                [choice] = loads(line.removeprefix("data: "))["choices"]
                ids += choice["token_ids"]
                logprobs += choice["logprobs"]["token_logprobs"]
                on_ids(ids)
    if choice.get("finish_reason") not in ("stop", "length"):
        raise RunError("the vLLM server ended its stream before the completion finished")
    return {"choices": [choice | {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}}]}
