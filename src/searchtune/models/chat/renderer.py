"""Rendering messages to token ids with a model's chat template, and parsing sampled ids into a turn.

The format is inferred by rendering probe messages through the template, so there is no per-model code.
"""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from searchtune.models.chat import probes
from searchtune.models.chat.context import TokenContext
from searchtune.models.chat.reasoning import split_reasoning
from searchtune.models.chat.response_parser import ResponseTemplateParser
from searchtune.models.chat.response_template import derive_response_templates
from searchtune.models.chat.template import load_chat_template
from searchtune.models.chat.tool_parsers import TOOL_PARSERS
from searchtune.models.chat.turn_format import THINK_DELIMITERS, TurnFormat
from searchtune.types import Message, TokenSequence, ToolCall, ToolSchema, Turn
from searchtune.utils.errors import InputError

_CONTROL_TAGS = [f"<{slash}{tag}>" for tag in ("tool_call", "tool_response", "result", "think") for slash in ("", "/")]
_TAG = re.compile(r"</?[\w|]+>|\[/?[A-Z_]+\]")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}")
_ROUND_TRIP_CALL = ToolCall(probes.NAME, {probes.KEY: '"a" < b\'s \\ c'})


class ChatRenderer:
    def __init__(self, tokenizer: Any, thinking: bool = False, stop_ids: Iterable[int] = ()) -> None:
        """Sets the extended template on `tokenizer`, so that the template is saved with it."""
        self.tokenizer = tokenizer
        self._draft_cache: dict[tuple[str, str], list[list[int]]] = {}
        self.template = load_chat_template(tokenizer, thinking)
        tokenizer.chat_template = self.template.source

        added_tokens = tokenizer.added_tokens_decoder
        declared_stop_ids = {tokenizer.eos_token_id, *stop_ids} - {None}
        stop_tokens = [token.content for token_id, token in added_tokens.items() if token_id in declared_stop_ids]
        special_tokens = [token.content for token in added_tokens.values() if token.special]
        self._special_pattern = _compile_alternation(special_tokens + stop_tokens)
        self._format = TurnFormat(self.template, self._special_pattern, _compile_alternation(stop_tokens))
        self.has_parallel_calls = self._format.has_parallel_calls
        self.end_id: int = tokenizer.convert_tokens_to_ids(self._format.answer_terminator)
        self.call_end_id: int = tokenizer.convert_tokens_to_ids(self._format.call_terminator)
        self.stop_ids = frozenset({self.end_id, self.call_end_id, *declared_stop_ids})
        self._control_pattern = _compile_alternation([*special_tokens, *stop_tokens, *self._find_control_strings()])

        probe_turns = [Turn(calls=[_ROUND_TRIP_CALL]), Turn(probes.CONTENT, thinking=probes.REASONING * thinking)]
        probe_texts = [self._format.render_turn(turn.to_message()) for turn in probe_turns]
        for format_name, response_parser in self._iterate_parsers():
            self.tool_call_format, self._response_parser = format_name, response_parser
            if [self._parse_text(text, probes.TOOLS) for text in probe_texts] == probe_turns:
                return
        raise InputError(f"the model's chat template renders turns in an unknown format: {probe_texts!r}")

    def render_prompt(self, messages: list[Message], tools: list[ToolSchema]) -> list[int]:
        """Return the prompt ids of an episode. Reasoning in earlier turns is omitted."""
        history = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in messages]
        return self._encode_text(self.template.render_text(self._escape_control_strings(history), tools))

    def render_continuation(self, messages: list[Message], call_names: Sequence[str] = ()) -> list[int]:
        """Return the ids between an assistant turn that called `call_names` and the start of the next turn."""
        names = [name if _TOOL_NAME.fullmatch(name) else "unknown" for name in call_names]
        names += ["unknown"] * (max(len(messages), 1) - len(names))  # a malformed call has a result but no name
        return self._encode_text(self._format.render_results(self._escape_control_strings(messages), names))

    def render_prefill(self, text: str, follows_results: bool = False) -> list[int]:
        """Return the ids of an assistant turn up to the end of `text`. Any reasoning block is empty and closed."""
        turn_text = self._format.render_turn(probes.ANSWER_MESSAGE, follows_results)
        return self._encode_text(turn_text.partition(probes.CONTENT)[0] + text)

    def get_draft_token_ids(self, tools: list[ToolSchema]) -> list[list[int]]:
        """Return the constant ids before and after the argument of a call to the first tool, for speculation."""
        function = tools[0]["function"] if tools else {}
        if not (parameters := function.get("parameters", {}).get("required")):
            return []
        key = function["name"], parameters[0]
        if key not in self._draft_cache:
            text = self._format.render_body(Turn(calls=[ToolCall(key[0], {key[1]: probes.VALUE})]))
            before, _, after = text.lstrip("\n").partition(probes.VALUE)
            self._draft_cache[key] = [self._encode_text(before), [*self._encode_text(after), self.call_end_id]]
        return self._draft_cache[key]

    def parse_turn(self, ids: list[int], tools: list[ToolSchema], follows_results: bool = False) -> Turn:
        """`follows_results` selects the generation prompt, which may open a reasoning block only after tool results."""
        is_complete = ids[-1] in self.stop_ids
        text = self.tokenizer.decode(ids[:-1] if is_complete else ids, clean_up_tokenization_spaces=False)
        return self._parse_text(text, tools, follows_results, is_complete)

    def encode_episodes(self, messages: list[Message], tools: list[ToolSchema]) -> list[TokenSequence]:
        """Encode a conversation as the agent loop would have built it: one episode for each user turn."""
        return list(self.iterate_episodes_reversed(messages, tools))[::-1]

    def iterate_episodes_reversed(
        self, messages: list[Message], tools: list[ToolSchema], context_tokens: int = sys.maxsize
    ) -> Iterator[TokenSequence]:
        """Yield the longest prompt first, so that a length check can stop without encoding every prefix.

        An assistant message with `weight` 0 is context only. An episode without a weighted assistant message is
        omitted. Old results are dropped to fit `context_tokens`; if that is not enough, the last segment exceeds it.
        """
        blocks = [list(block) for _, block in groupby(messages, lambda message: message["role"] == "assistant")]
        prompt_length, end = len(messages), len(blocks)
        for index, block in reversed(list(enumerate(blocks))):
            if block[0]["role"] != "assistant" and (not index or any(message["role"] != "tool" for message in block)):
                turns = blocks[index + 1 : end]
                end = index
                if any(turn[0]["role"] == "assistant" and turn[0].get("weight", 1) for turn in turns):
                    yield self._encode_episode(messages[:prompt_length], turns, tools, context_tokens)
            prompt_length -= len(block)

    def _encode_episode(
        self, prompt: list[Message], blocks: list[list[Message]], tools: list[ToolSchema], context_tokens: int
    ) -> TokenSequence:
        context = TokenContext(self, tools)
        context.append_messages(prompt)
        call_names: list[str] = []
        for index, block in enumerate(blocks):
            if block[0]["role"] == "tool":
                context.append_messages(block, call_names)
                continue
            [message] = self._escape_control_strings(block[:1])
            call_names = [call["function"]["name"] for call in message.get("tool_calls") or []]
            ids = self._encode_text(self._format.render_turn(message, follows_results=index > 0))
            ids.append(self.call_end_id if call_names else self.end_id)
            has_space = context.reserve_tokens(len(ids), context_tokens)
            context.append_turn_ids(ids, is_completion=bool(message.get("weight", 1)))
            if not has_space:
                break
        return context.tokens

    def _find_control_strings(self) -> list[str]:
        """Return the delimiters that are not special tokens, including those that the tokenizer splits."""
        added_tokens = [token.content for token in self.tokenizer.added_tokens_decoder.values()]
        call_text = self._format.render_body(Turn(calls=[probes.CALL]))
        return [
            *_CONTROL_TAGS,
            *_TAG.findall(self._format.render_results([probes.RESULT_MESSAGE], [probes.NAME])),
            *(token for token in added_tokens if token[0] in "<["),
            *(token for token in added_tokens if len(token) > 1 and not token.isascii() and token in call_text),
        ]

    def _iterate_parsers(self) -> Iterator[tuple[str, ResponseTemplateParser | None]]:
        """Yield the name and parser of each candidate format, in order of preference."""
        if self._format.reasoning_delimiters == THINK_DELIMITERS:
            yield from ((name, None) for name in TOOL_PARSERS)
        for response_template in derive_response_templates(self._format):
            yield "derived", ResponseTemplateParser(response_template)
        # Last, so that a chat template is parsed alike with and without one. Some also reject `-` in a tool's name.
        if response_template := self.tokenizer.response_template:
            with suppress(ValueError):  # such as a template without tool calls
                yield "response_template", ResponseTemplateParser(response_template)

    def _parse_text(
        self, text: str, tools: list[ToolSchema], follows_results: bool = False, is_complete: bool = True
    ) -> Turn:
        if opening := self._format.reasoning_openings[follows_results]:
            text = opening + text.lstrip().removeprefix(opening.strip())
        thinking = ""
        if self._format.reasoning_delimiters == THINK_DELIMITERS:
            thinking, text = split_reasoning(text)
        if self._response_parser:
            turn = self._response_parser.parse_turn(text, tools, is_complete)
        else:
            turn = Turn(*TOOL_PARSERS[self.tool_call_format](text, tools))
        return Turn(turn.content.strip(), turn.calls, (thinking + turn.thinking).strip())

    def _escape_control_strings(self, messages: list[Message]) -> list[Message]:
        """Insert a space into control strings. System and assistant messages may still contain non-special tags."""

        def escape_value(value: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(value, dict):
                return {key: escape_value(item, pattern) for key, item in value.items()}
            if isinstance(value, list):
                return [escape_value(item, pattern) for item in value]
            if isinstance(value, str):
                return pattern.sub(lambda match: f"{match[0][0]} {match[0][1:]}", value)
            return value

        return [
            escape_value(
                message, self._control_pattern if message["role"] in ("user", "tool") else self._special_pattern
            )
            for message in messages
        ]

    def _encode_text(self, text: str) -> list[int]:
        # The template already includes any BOS token.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _compile_alternation(strings: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
