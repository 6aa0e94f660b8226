"""A chat model that runs in this process, on the inference engine."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from searchtune.models.client.protocol import ChatRequest, Reply
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Row, Sampler, SampleRequest, StopReason, Usage
from searchtune.utils.errors import ServiceError

if TYPE_CHECKING:
    from searchtune.models.chat.renderer import ChatRenderer


def load_local_model(model_directory: ModelDirectory, runtime: RuntimeSettings) -> tuple["ChatRenderer", Sampler]:
    from searchtune.inference.engine import InferenceEngine
    from searchtune.models.causal_lm import CausalLM
    from searchtune.models.device import DeviceContext

    causal_lm = CausalLM(model_directory, AgentSettings(), DeviceContext.from_settings(runtime))
    return causal_lm.chat, InferenceEngine(causal_lm)


class LocalModel:
    """Loads the weights at the first cache miss."""

    def __init__(self, identity: Any, load_model: Callable[[], tuple["ChatRenderer", Sampler]]) -> None:
        self.identity = identity
        self._load_model = load_model

    @cached_property
    def _renderer_and_sampler(self) -> tuple["ChatRenderer", Sampler]:
        return self._load_model()

    async def complete(self, request: ChatRequest) -> Reply:
        chat, sampler = self._renderer_and_sampler
        tools = [] if request.tool_choice == "none" else request.tools
        # There is no constrained decoding, but prefilling the start of the object usually yields valid JSON.
        prefill = _build_json_prefill(request.schema or {})
        prefill_ids = chat.render_prefill(prefill) if prefill else []
        prompt = chat.render_prompt(request.messages, tools) + prefill_ids
        remaining_tokens = min(request.max_tokens, sampler.context_tokens - len(prompt))
        if remaining_tokens <= 0:
            raise ServiceError(f"a prompt of {len(prompt):,} tokens fills the context of {sampler.context_tokens:,}")
        ids = (await sampler.sample(SampleRequest(prompt, remaining_tokens, request.temperature, request.seed))).ids
        cut_off = None if ids[-1] in chat.stop_ids else StopReason.TOKEN_LIMIT
        turn = replace(chat.parse_turn(prefill_ids + ids, tools), cut_off=cut_off)
        if prefill:
            with suppress(ValueError, RecursionError):  # discard any text after the object
                _, object_end = json.JSONDecoder().raw_decode(turn.content)
                turn = replace(turn, content=turn.content[:object_end], cut_off=None)
        return Reply(turn, Usage(len(prompt), len(ids)))


def _build_json_prefill(schema: Row) -> str:
    """Return the JSON text that precedes the value of the first property of `schema`."""
    for name, property_schema in schema.get("properties", {}).items():
        return f"{{{json.dumps(name)}:" + (' "' if property_schema.get("type") == "string" else "")
    return ""
