"""The bookkeeping of a running episode: its messages, the results in its context, and its redundant calls."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from searchtune.agent.tools.base import RetrievedSource, ToolOutput
from searchtune.agent.tools.search import NO_RESULTS, find_showing_rank
from searchtune.types import Message, ToolCall, Trajectory, Turn
from searchtune.utils.text import normalize_text

AgentStep = Turn | ToolCall | list[RetrievedSource]
"""A completed turn, a tool call that is starting, or the results of one search."""
StepCallback = Callable[[AgentStep], None]


@dataclass
class EpisodeState:
    episode: Trajectory
    on_step: StepCallback
    rank_offset: int
    """The number of results shown before this episode."""
    sources: list[RetrievedSource] = field(default_factory=list)
    _turn_index: int = -1
    _dropped_count: int = 0
    _call_keys: dict[int, tuple[str, ...]] = field(default_factory=dict)
    """By call number, for the successful calls whose results are still in the context."""

    def record_turn(self, new_messages: list[Message], turn: Turn) -> None:
        self.episode.messages += [*new_messages, turn.to_message()]
        self._turn_index += 1
        if turn.dropped_count > self._dropped_count:
            self._forget_dropped_results(turn.dropped_count)
        self.on_step(turn)

    def count_rejected_calls(self, turn: Turn) -> None:
        self.episode.calls += len(turn.calls)
        self.episode.invalid_calls += len(turn.calls)
        self._mark_turn_redundant()

    def record_output(self, call: ToolCall, call_number: int, output: ToolOutput) -> Message:
        """Return the tool message. Call this in call order, which determines the ranks."""
        if output.error == "invalid" or (not output.error and self._register_call(call, call_number, output)):
            self._mark_turn_redundant()
        first_rank = self.rank_offset + len(self.sources) + 1
        content = output.render_text(first_rank)
        if new_sources := [RetrievedSource(rank, call_number, hit) for rank, hit in enumerate(output.hits, first_rank)]:
            self.sources.extend(new_sources)
            self.on_step(new_sources)
        return {"role": "tool", "content": content, "result_ids": output.result_ids}

    def _register_call(self, call: ToolCall, call_number: int, output: ToolOutput) -> bool:
        """Return whether the call is redundant. A first search without results is not, since that is information."""
        key: tuple[str, ...]
        if output.hits:
            key = (call.name, normalize_text(call.arguments.get("query", "")))
            has_new_text = not all(
                find_showing_rank(hit.result.id, hit.excerpt_text, self.sources) for hit in output.hits
            )
        else:  # the same arguments can give another output: the next part of a page, or a function's new state
            key = (call.name, repr(call.arguments), output.text)
            has_new_text = output.text != NO_RESULTS or not self._call_keys
        is_repeat = key in self._call_keys.values()
        self._call_keys[call_number] = key
        return is_repeat or not has_new_text

    def _mark_turn_redundant(self) -> None:
        if self._turn_index >= 0 and self._turn_index not in self.episode.redundant_turns:
            self.episode.redundant_turns.append(self._turn_index)

    def _forget_dropped_results(self, dropped_count: int) -> None:
        """A dropped result can be retrieved again: it is then shown in full, and the call is not redundant."""
        self._dropped_count = dropped_count
        last_call_number = dropped_count - sum(message["role"] == "tool" for message in self.episode.task.messages)
        self._call_keys = {number: key for number, key in self._call_keys.items() if number > last_call_number}
        dropped_ranks = {source.rank for source in self.sources if source.call_number <= last_call_number}
        self.sources = [
            replace(source, hit=replace(source.hit, excerpt_text=""))
            if dropped_ranks & {source.rank, source.hit.first_rank}
            else source
            for source in self.sources
        ]
