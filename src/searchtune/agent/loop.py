"""The agent loop: sample a turn, execute its tool calls, and repeat until the policy answers or reaches a limit."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random

from searchtune.agent.episode_state import EpisodeState, StepCallback
from searchtune.agent.tools.base import InvalidCallError, Tool, ToolOutput
from searchtune.agent.tools.functions import FunctionTool
from searchtune.inference.endpoint_policy import EndpointConversation
from searchtune.inference.policy import ANSWER_PREFILL, TokenConversation
from searchtune.models.chat.tool_parsers import split_unparsed_call
from searchtune.settings.agent import AgentSettings
from searchtune.types import Conversation, Message, Policy, StopReason, Task, ToolCall, Trajectory, Turn
from searchtune.utils.errors import RunError
from searchtune.utils.http import enforce_timeout
from searchtune.utils.logging import logger
from searchtune.utils.outages import describe_error, is_invalid_query, is_outage

LAST_TURN_NOTICE = "No searches left. Answer now."
SEARCH_FAILED = "Error: the search failed."
OVER_BUDGET = "over the budget"
SEARCH_FIRST_TEMPLATE = "Search results:\n{results}\n\nQuestion: {question}"
_REPEATED_QUESTION_CHARS = 1000


def prepend_system_prompt(messages: list[Message], prompt: str) -> list[Message]:
    """Merge `prompt` and any system messages into one leading system message, separated by blank lines."""
    system_texts = [message["content"] for message in messages if message["role"] == "system" and message["content"]]
    other_messages = [message for message in messages if message["role"] != "system"]
    return [{"role": "system", "content": "\n\n".join([prompt, *system_texts])}, *other_messages]


class Agent:
    def __init__(
        self, policy: Policy, tools: Sequence[Tool], settings: AgentSettings, force_answer: bool = False
    ) -> None:
        """With `force_answer`, a call after the budget is spent is counted, and followed by a turn that cannot call.

        Training leaves it off, so that such a call ends the episode without an answer, and is penalized."""
        self.settings = settings
        self._force_answer = force_answer
        self._policy = policy
        self._tools = {tool.schema["function"]["name"]: tool for tool in tools}
        self._logged_errors: set[tuple[str, type, str]] = set()

    @property
    def sampler(self) -> object:
        """None unless the policy is token-exact."""
        return getattr(self._policy, "sampler", None)

    async def run(
        self,
        task: Task,
        rng: Random,
        budget: int | None = None,
        on_step: StepCallback = lambda step: None,
        last_rank: int = 0,
        should_stop: Callable[[], bool] = lambda: False,
    ) -> Trajectory:
        """Run one episode. Result ranks continue from `last_rank`, or else from the results in `task.messages`.

        If `should_stop` returns True after a turn, that turn is the answer."""
        if not task.may_call:
            budget = 0
        elif budget is None:
            budget = self.settings.budget
        schemas = [] if self.settings.search_first else [tool.schema for tool in self._tools.values()]
        conversation = self._policy.start_conversation(schemas, rng, task.may_call)
        episode = Trajectory(task, budget, [], conversation.tokens, usage=conversation.usage)
        rank_offset = last_rank or sum(len(message.get("result_ids", [])) for message in task.messages)
        state = EpisodeState(episode, on_step, rank_offset)

        search_first = self.settings.search_first and budget > 0
        new_messages = prepend_system_prompt(
            task.messages, self.settings.format_system_prompt(0 if search_first else budget)
        )
        if search_first:
            new_messages[-1] = await self._build_search_first_message(state)

        is_last_turn = search_first or not task.may_call or (self._force_answer and budget == 0)
        while True:
            if is_last_turn and self._force_answer:
                turn = await self._generate_last_turn(conversation, new_messages, state, should_stop)
            else:
                turn = await conversation.generate_turn(new_messages)
                state.record_turn(new_messages, turn)
            if should_stop():
                episode.stop_reason = StopReason.ANSWERED
                return episode
            if turn.cut_off or not turn.calls:
                episode.stop_reason = turn.cut_off or (StopReason.ANSWERED if turn.content else StopReason.EMPTY)
                if turn.cut_off is StopReason.MODEL_FAILED:
                    episode.failures += 1
                return episode

            if is_last_turn:
                state.count_rejected_calls(turn)
                episode.stop_reason = StopReason.OVER_BUDGET
                return episode

            first_call_number = episode.calls + 1
            episode.calls += len(turn.calls)
            new_messages = await self._execute_calls(turn.calls, first_call_number, state)
            is_last_turn = episode.calls >= budget
            if is_last_turn:
                # Not a user message, because chat templates drop the reasoning that precedes one.
                new_messages[-1]["content"] += f"\n{LAST_TURN_NOTICE}"

    async def _generate_last_turn(
        self,
        conversation: Conversation,
        new_messages: list[Message],
        state: EpisodeState,
        should_stop: Callable[[], bool],
    ) -> Turn:
        """Generate and record a turn. If it makes calls, reject them and generate an answer.

        The returned turn has calls only if the answer has no text."""
        assert isinstance(conversation, TokenConversation | EndpointConversation)
        if isinstance(conversation, EndpointConversation):
            conversation.may_call = False
        turn = self._extract_unparsed_call(await conversation.generate_turn(new_messages))
        state.record_turn(new_messages, turn)
        if turn.cut_off or not turn.calls or should_stop():
            return turn

        state.count_rejected_calls(turn)
        new_messages = [{"role": "tool", "content": f"Error: {OVER_BUDGET}.", "result_ids": []} for _ in turn.calls]
        # Without the question, a small model continues the error message instead of answering.
        question = state.episode.task.question[-_REPEATED_QUESTION_CHARS:]
        new_messages[-1]["content"] += f"\n{LAST_TURN_NOTICE}\nQuestion: {question}"
        keep_prefill = ANSWER_PREFILL in state.episode.messages[0]["content"]  # the system prompt asks for it
        turn = self._extract_unparsed_call(await conversation.generate_answer(new_messages, keep_prefill))
        if turn.content in ("", ANSWER_PREFILL):
            turn = replace(turn, content="")
        elif turn.calls:  # the text before a call is complete, even if the call was cut off
            state.count_rejected_calls(turn)
            turn = Turn(turn.content, thinking=turn.thinking)
        state.record_turn(new_messages, turn)
        return turn

    def _extract_unparsed_call(self, turn: Turn) -> Turn:
        """A server returns a call as text if `tool_choice` is "none", and a parser keeps a malformed call as text."""
        content, call_text = split_unparsed_call(turn.content, self._tools)
        return replace(turn, content=content, calls=turn.calls or [ToolCall(error=OVER_BUDGET)]) if call_text else turn

    async def _build_search_first_message(self, state: EpisodeState) -> Message:
        """Search for the question itself, and return a user message with the results and the question."""
        question = state.episode.task.question
        query = " ".join(question.split())[: self.settings.query_chars]
        state.episode.calls = 1
        [tool_message] = await self._execute_calls([ToolCall(self.settings.tool_name, {"query": query})], 1, state)
        content = SEARCH_FIRST_TEMPLATE.format(results=tool_message["content"], question=question)
        return tool_message | {"role": "user", "content": content}

    async def _execute_calls(self, calls: list[ToolCall], first_call_number: int, state: EpisodeState) -> list[Message]:
        """Execute one turn's calls concurrently. Ranks follow call order, not completion order."""
        outputs = await asyncio.gather(
            *(self._execute_call(call, call_number, state) for call_number, call in enumerate(calls, first_call_number))
        )
        return [
            state.record_output(call, call_number, output)
            for call_number, (call, output) in enumerate(zip(calls, outputs, strict=True), first_call_number)
        ]

    async def _execute_call(self, call: ToolCall, call_number: int, state: EpisodeState) -> ToolOutput:
        episode = state.episode
        try:
            if call_number > episode.budget:
                raise InvalidCallError(OVER_BUDGET)
            if call.error or call.name not in self._tools:
                raise InvalidCallError(call.error or f"unknown tool; use {' or '.join(self._tools)}")
            state.on_step(call)
            async with enforce_timeout(self.settings.call_seconds):
                return await self._tools[call.name].call(call.arguments, episode.task, state.sources)
        except InvalidCallError as error:
            episode.invalid_calls += 1
            return ToolOutput(f"Error: {error}.", error="invalid")
        except RunError:  # fatal, such as exhausted credit: no later call can succeed
            raise
        except Exception as error:
            is_failure = self._record_tool_error(call.name, error, episode)
            text = SEARCH_FAILED if call.name == self.settings.tool_name else f"Error: {call.name} failed."
            return ToolOutput(text, error="failure" if is_failure else "invalid")

    def _record_tool_error(self, tool_name: str, error: Exception, episode: Trajectory) -> bool:
        """Count `error` in `failures` or `invalid_calls`, log its type once, and return whether it is a failure."""
        # An unclassified error is attributed to the service for a search backend, and to the arguments for a function.
        is_function = isinstance(self._tools[tool_name], FunctionTool)
        is_failure = is_outage(error) if is_function else not is_invalid_query(error)
        if is_failure:
            counter_name = "failures"
            episode.failures += 1
            if isinstance(error, TimeoutError):
                episode.timeouts += 1
        else:
            counter_name = "invalid_calls"
            episode.invalid_calls += 1
        error_key = (tool_name, type(error), counter_name)
        if error_key not in self._logged_errors:
            self._logged_errors.add(error_key)
            logger.warning(
                f"{tool_name} failed with {describe_error(error)}; such calls are counted in `{counter_name}`"
            )
        return is_failure
