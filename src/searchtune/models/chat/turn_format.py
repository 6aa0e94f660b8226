"""The text of an assistant turn and of the results that follow it, cut out of a chat template's rendering of probes."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from searchtune.models.chat import probes
from searchtune.models.chat.template import ChatTemplate
from searchtune.types import Message, ToolCall, Turn
from searchtune.utils.errors import InputError

THINK_DELIMITERS = "<think>\n", "\n</think>\n\n"
# Early Gemma 4 templates remove this block from the history, and never render it.
_THOUGHT_CHANNEL_DELIMITERS = "<|channel>thought\n", "\n<channel|>"
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class TurnFormat:
    def __init__(self, template: ChatTemplate, special_tokens: re.Pattern[str], stop_tokens: re.Pattern[str]) -> None:
        self._template = template
        self.answer_terminator = self._find_answer_terminator(special_tokens, stop_tokens)
        self.call_terminator = self._find_call_terminator(special_tokens, stop_tokens)
        parallel_text = template.render_probe(probes.USER_MESSAGE, Turn(calls=[probes.CALL] * 2).to_message())
        self.has_parallel_calls = parallel_text.count(probes.VALUE) == 2

        self._renders_reasoning: dict[bool, bool] = {}
        """By whether the turn has calls."""
        self.reasoning_delimiters = self._probe_reasoning()
        opening, closing = (re.escape(delimiter.strip()) for delimiter in self.reasoning_delimiters)
        self._empty_reasoning = re.compile(rf"\A\s*(?:{opening})?\s*{closing}\s*")

        prompt = template.render_text([probes.USER_MESSAGE])
        continuation = self.render_results([probes.RESULT_MESSAGE], [probes.NAME])
        if probes.RESULT not in continuation:
            raise InputError("the model's chat template does not render tool results")
        self.reasoning_openings = {
            follows_results: match[0] if (match := re.search(rf"{opening}\s*\Z", text)) else ""
            for follows_results, text in ((False, prompt), (True, continuation))
        }
        """The end of the generation prompt if it opens a reasoning block, by whether the turn follows tool results."""
        header = prompt.removesuffix(self.reasoning_openings[False])
        answer_text = template.render_probe(probes.USER_MESSAGE, probes.ANSWER_MESSAGE)
        if not answer_text.startswith(header):  # the generation prompt may close an empty block that no turn has
            header = re.sub(rf"{opening}\s*{closing}\s*\Z", "", header)
        self._header, self._prefill_length = header, len(prompt) - len(header)

    def render_turn(self, message: Message, follows_results: bool = False) -> str:
        """Return the text that the model must generate to produce `message`, without the terminator."""
        text = self._render_after_header(message)
        if prompt_opening := self.reasoning_openings[follows_results]:
            opening, closing = self.reasoning_delimiters
            for prefix in (prompt_opening, opening.strip()):
                if text.startswith(prefix):
                    return text.removeprefix(prefix)
            return text if text.startswith(closing.strip()) else closing + text
        return text

    def render_body(self, turn: Turn) -> str:
        """Return the part of a turn after its reasoning block."""
        return self._empty_reasoning.sub("", self._render_after_header(turn.to_message()))

    def render_results(self, messages: list[Message], call_names: list[str]) -> str:
        """Return the text between the terminator of a turn that called `call_names` and the start of the next turn."""
        calls = [ToolCall(name, {probes.KEY: "?"}) for name in call_names[: None if self.has_parallel_calls else 1]]
        calls[-1] = replace(calls[-1], arguments=probes.CALL.arguments)
        text = self._template.render_text([probes.USER_MESSAGE, Turn(calls=calls).to_message(), *messages])
        return text.partition(probes.VALUE)[2].partition(self.call_terminator)[2]

    def _render_after_header(self, message: Message) -> str:
        calls = message.get("tool_calls", [])
        if len(calls) > 1 and not self.has_parallel_calls:
            raise InputError("the model's chat template rejects the conversation: it renders one tool call per turn")
        message = dict(message)
        reasoning = message.pop("reasoning_content", "")
        reasoning = reasoning if self._template.thinking else ""

        text = ""
        if reasoning and self._renders_reasoning[bool(calls)]:
            # gpt-oss rejects a call that has both reasoning and content.
            text = self._template.render_probe(probes.USER_MESSAGE, _add_reasoning(message, reasoning))
        is_reasoning_missing = bool(reasoning) and not text
        text = text or self._template.render_text([probes.USER_MESSAGE, message], add_generation_prompt=False)
        if not text.startswith(self._header):  # some templates include the current date
            prompt = self._template.render_text([probes.USER_MESSAGE])
            self._header = prompt[: len(prompt) - self._prefill_length]
        if not text.startswith(self._header):
            raise InputError("the model's chat template renders a turn that does not start with its generation prompt")
        text = text[len(self._header) :].partition(self.answer_terminator)[0].partition(self.call_terminator)[0]
        if is_reasoning_missing:
            return reasoning.join(self.reasoning_delimiters) + self._empty_reasoning.sub("", text)
        return text

    def _find_answer_terminator(self, special_tokens: re.Pattern[str], stop_tokens: re.Pattern[str]) -> str:
        """A turn may end with several special tokens, or with none, so that the next role's token terminates it."""
        final_suffix, inner_suffix = (
            self._template.render_probe(probes.USER_MESSAGE, probes.ANSWER_MESSAGE, *later_messages)
            .partition(probes.CONTENT)[2]
            .partition(probes.QUESTION)[0]
            for later_messages in ([], [probes.USER_MESSAGE])
        )
        match = (
            stop_tokens.match(final_suffix)
            or stop_tokens.search(inner_suffix)
            or special_tokens.search(final_suffix + inner_suffix)
        )
        if not match:
            raise InputError("the model's chat template does not end a turn with a special token")
        return match[0]

    def _find_call_terminator(self, special_tokens: re.Pattern[str], stop_tokens: re.Pattern[str]) -> str:
        final_suffix, inner_suffix = (
            self._template.render_text([probes.USER_MESSAGE, probes.CALL_MESSAGE, *results], None, bool(results))
            .partition(probes.VALUE)[2]
            .partition(probes.RESULT)[0]
            for results in ([], [probes.RESULT_MESSAGE])
        )
        if self.answer_terminator in inner_suffix:
            return self.answer_terminator
        # Special tokens that end before `call_length` belong to the call's own syntax.
        call_length = len(find_common_prefix(final_suffix, inner_suffix))
        match = stop_tokens.search(inner_suffix) or next(
            (match for match in special_tokens.finditer(inner_suffix) if match.end() >= call_length), None
        )
        if not match:
            raise InputError("the model's chat template does not end a tool call with a special token")
        return match[0]

    def _probe_reasoning(self) -> tuple[str, str]:
        """Record which turns the template renders with their reasoning, and return the text around it."""
        template = replace(self._template, thinking=True)
        prompt = template.render_text([probes.USER_MESSAGE])
        delimiters = _THOUGHT_CHANNEL_DELIMITERS if "<channel|>" in template.source else THINK_DELIMITERS
        for has_calls, message in ((True, probes.CALL_MESSAGE), (False, probes.ANSWER_MESSAGE)):
            text = template.render_probe(probes.USER_MESSAGE, _add_reasoning(message, probes.REASONING))
            opening, marker, suffix = text.removeprefix(prompt).partition(probes.REASONING)
            self._renders_reasoning[has_calls] = bool(marker)
            if marker and "</think>" not in suffix:
                body = template.render_probe(probes.USER_MESSAGE, message).removeprefix(prompt)
                if opening.strip() and suffix.endswith(body) and suffix.removesuffix(body).strip():
                    delimiters = opening, suffix.removesuffix(body)
        return delimiters


def find_common_prefix(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]


def _add_reasoning(message: Message, reasoning: str) -> Message:
    return message | dict.fromkeys(_REASONING_KEYS, reasoning)
