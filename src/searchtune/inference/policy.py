"""The token-level policy, which records sampled ids and can therefore be trained."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from random import Random

from searchtune.models.chat.context import TokenContext
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import (
    Completion,
    Message,
    Sampler,
    SampleRequest,
    StopReason,
    TokenSequence,
    ToolSchema,
    Turn,
    Usage,
)
from searchtune.utils.plugins import check_installed

ANSWER_PREFILL = "Answer:"
_PARSE_GROWTH_DIVISOR = 64  # a partial turn is parsed again after growing by 1/64, so the total cost is linear


@dataclass(frozen=True)
class TokenPolicy:
    """Records every sampled token id, so that training uses exactly the ids that were sampled."""

    chat: ChatRenderer
    sampler: Sampler
    temperature: float
    max_tokens: int
    record_routes: bool = False
    on_partial: Callable[[Turn], bool] | None = None
    """Called with the partial turn during generation. Returning True ends the turn; it then has no logprobs."""

    def start_conversation(self, tools: list[ToolSchema], rng: Random, may_call: bool = True) -> "TokenConversation":
        return TokenConversation(self, TokenContext(self.chat, tools), rng)


@dataclass
class TokenConversation:
    policy: TokenPolicy
    context: TokenContext
    rng: Random
    usage: list[Usage | None] = field(default_factory=list)
    _call_names: list[str] = field(default_factory=list)
    _episode_key: int | None = None

    @property
    def tokens(self) -> TokenSequence:
        return self.context.tokens

    async def generate_turn(self, messages: list[Message]) -> Turn:
        follows_results = bool(self.tokens.ids)
        return await self._sample_turn(
            messages, [], lambda ids: self.policy.chat.parse_turn(ids, self.context.tools, follows_results)
        )

    async def generate_answer(self, messages: list[Message], keep_prefill: bool) -> Turn:
        """Generate a turn that cannot start with reasoning or a call, by prefilling it with `ANSWER_PREFILL`.

        Unlike a logit mask, a prefill works with every sampler, and with call syntaxes that have no special token."""
        follows_results = bool(self.tokens.ids)
        prefill_ids = self.policy.chat.render_prefill(ANSWER_PREFILL, follows_results)

        def parse_ids(ids: list[int]) -> Turn:
            turn = self.policy.chat.parse_turn(prefill_ids + ids, self.context.tools, follows_results)
            return turn if keep_prefill else replace(turn, content=turn.content.removeprefix(ANSWER_PREFILL).lstrip())

        return await self._sample_turn(messages, prefill_ids, parse_ids)

    async def _sample_turn(
        self, messages: list[Message], prefill_ids: list[int], parse_ids: Callable[[list[int]], Turn]
    ) -> Turn:
        """If the context is full, before or during the turn, drop old results and continue."""
        policy, context = self.policy, self.context
        context.append_messages(messages, self._call_names)
        context.append_turn_ids(prefill_ids, is_completion=False)
        ids: list[int] = []
        input_token_count = 0
        cut_off = None

        def parse_partial_turn(new_ids: list[int]) -> Turn:
            return parse_ids(ids + new_ids)

        while not (ids and ids[-1] in policy.chat.stop_ids):
            remaining_tokens = policy.max_tokens - self.tokens.completion_count
            if remaining_tokens <= 0 or not context.reserve_tokens(1, policy.sampler.context_tokens):
                cut_off = StopReason.TOKEN_LIMIT if remaining_tokens <= 0 else StopReason.CONTEXT_LIMIT
                break
            input_token_count += len(self.tokens.ids)
            ids += await self._sample_completion(remaining_tokens, parse_partial_turn)
        if not ids:
            return Turn(cut_off=cut_off)
        self.usage.append(Usage(input_token_count, len(ids)))
        turn = replace(parse_ids(ids), dropped_count=context.dropped_count)
        self._call_names = [call.name for call in turn.calls if not call.error]
        return replace(turn, cut_off=cut_off) if cut_off else turn

    async def _sample_completion(self, max_tokens: int, parse_ids: Callable[[list[int]], Turn]) -> list[int]:
        """Sample after the current context, and append the completion to it."""
        policy, tokens = self.policy, self.tokens
        if self._episode_key is None:
            self._episode_key = hash(tuple(tokens.ids))
        request = SampleRequest(
            list(tokens.ids),
            min(max_tokens, policy.sampler.context_tokens - len(tokens.ids)),
            policy.temperature,
            self.rng.getrandbits(64),
            policy.chat.get_draft_token_ids(self.context.tools),
            episode_key=self._episode_key,
            routes_start_index=sum(map(len, tokens.routes)) if policy.record_routes else None,
        )
        if on_partial := policy.on_partial:
            completion = await self._stream_completion(request, lambda ids: on_partial(parse_ids(ids)))
        else:
            completion = await policy.sampler.sample(request)
        self.context.append_turn_ids(completion.ids, is_completion=True)
        tokens.logprobs += completion.logprobs
        tokens.versions += completion.versions
        if policy.record_routes:
            tokens.routes.append(completion.routes)
        return completion.ids

    async def _stream_completion(self, request: SampleRequest, should_stop: Callable[[list[int]], bool]) -> Completion:
        """Pass the growing ids to `should_stop`, and cancel the request once it returns True."""
        parsed_length = 0
        stopped_ids: list[int] = []

        def handle_ids(ids: list[int]) -> None:
            nonlocal parsed_length
            if not stopped_ids and len(ids) > parsed_length + parsed_length // _PARSE_GROWTH_DIVISOR:
                parsed_length = len(ids)
                if should_stop(ids):
                    stopped_ids.extend(ids)
                    sample_task.cancel()

        sample_task = asyncio.ensure_future(self.policy.sampler.sample(replace(request, on_token_ids=handle_ids)))
        try:
            return await sample_task
        except asyncio.CancelledError:
            if not stopped_ids:
                raise
            return Completion([*stopped_ids, self.policy.chat.end_id])


def open_policy(
    model_directory: ModelDirectory,
    agent: AgentSettings,
    runtime: RuntimeSettings,
    temperature: float,
    account: BillingAccount,
) -> TokenPolicy:
    """Load a frozen model at Tinker, on vLLM servers, or in process on every rank. `account` pays Tinker."""
    # Imported here, so that commands can validate their input before torch loads.
    from searchtune.inference.engine import InferenceEngine
    from searchtune.models.causal_lm import CausalLM
    from searchtune.models.config import ModelConfig
    from searchtune.models.device import init_device_context
    from searchtune.utils.rpc import has_worker_ranks

    sampler: Sampler
    if model_directory.tinker_checkpoint or runtime.learner == "tinker":
        check_installed("tinker", "tinker")
        from searchtune.inference.tinker import TinkerSampler

        model_config = ModelConfig(model_directory, agent)
        sampler = TinkerSampler(model_config, account).create_client()
    elif runtime.vllm:
        from searchtune.inference.vllm import VllmSampler

        model_config = ModelConfig(model_directory, agent)
        sampler = VllmSampler(model_config, runtime)
        sampler.set_sleeping(False)
        sampler.load_model(model_directory)
    elif has_worker_ranks():
        from searchtune.inference.data_parallel import DataParallelSampler

        init_device_context(runtime)
        sampler = DataParallelSampler(model_directory, agent, runtime)
        model_config = sampler.replica.causal_lm.model_config
    else:
        return InferenceEngine(CausalLM(model_directory, agent, init_device_context(runtime))).create_policy(
            temperature
        )
    return TokenPolicy(model_config.chat, sampler, temperature, agent.max_tokens)
