"""A model's Jinja chat template, extended with bundled preambles until it renders everything that an episode contains.

The extended template is saved with a trained model, so that other servers build the same prompts.
"""

from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, Self

from jinja2 import TemplateError

from searchtune.models.chat import probes
from searchtune.types import Message, ToolCall, ToolSchema, Turn
from searchtune.utils.errors import InputError


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    source: str
    thinking: bool
    reasoning_effort: str | None = None

    def render_text(
        self, messages: list[Message], tools: list[ToolSchema] | None = None, add_generation_prompt: bool = True
    ) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                _link_results_to_calls(messages),
                tools=tools or None,
                chat_template=self.source,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                enable_thinking=self.thinking,
                thinking=self.thinking,  # DeepSeek's name for it
                **({"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}),
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the model's chat template rejects the conversation: {error}") from None
        return text

    def render_probe(self, *messages: Message, tools: list[ToolSchema] | None = None) -> str:
        """Render without a generation prompt. The result is empty if the template rejects `messages`."""
        try:
            return self.render_text(list(messages), tools, add_generation_prompt=False)
        except InputError:
            return ""

    def prepend_preamble(self, name: str) -> Self:
        return replace(self, source=_read_bundled_template(name) + self.source)


def load_chat_template(tokenizer: Any, thinking: bool) -> ChatTemplate:
    """Return the tokenizer's template, with a preamble for each part of an episode that it does not render."""
    source = (
        tokenizer.get_chat_template(tools=probes.TOOLS) if tokenizer.chat_template else _read_bundled_template("plain")
    )
    template = ChatTemplate(tokenizer, source, thinking)
    if probes.QUESTION not in template.render_probe(probes.USER_MESSAGE):
        with_parts = template.prepend_preamble("wrap_content")
        if probes.QUESTION not in with_parts.render_probe(probes.USER_MESSAGE):
            template.render_text([probes.USER_MESSAGE])  # raises the template's own error, if it has one
            raise InputError("the model's chat template does not render a user message")
        template = with_parts
    if probes.CONTENT not in template.render_probe({"role": "system", "content": probes.CONTENT}, probes.USER_MESSAGE):
        template = template.prepend_preamble("merge_system")
    return _enable_reasoning_effort(_add_tool_support(template))


def _add_tool_support(template: ChatTemplate) -> ChatTemplate:
    tool_prompt = template.render_probe(probes.USER_MESSAGE, tools=probes.TOOLS)
    if probes.NAME not in tool_prompt:
        return template.prepend_preamble("add_tools")

    unescaped_value = f"{probes.VALUE}'\"\\"
    call_message = Turn(calls=[ToolCall(probes.NAME, {probes.KEY: unescaped_value})]).to_message()
    call_text = template.render_probe(probes.USER_MESSAGE, call_message)
    if probes.VALUE not in call_text:
        if "<tool_call>" in tool_prompt:  # the prompt already describes the syntax that `add_calls` writes
            return template.prepend_preamble("add_calls")
        return template.prepend_preamble("hide_tools").prepend_preamble("add_tools")
    for quote in "'\"":
        if f"{probes.KEY}={quote}{unescaped_value}{quote}" in call_text:
            preamble = f"{{%- set string_quote = {quote!r} -%}}\n{_read_bundled_template('escape_arguments')}"
            return replace(template, source=preamble + template.source)
    return template


def _enable_reasoning_effort(template: ChatTemplate) -> ChatTemplate:
    """Some templates have no `enable_thinking`, and disable reasoning by a default `reasoning_effort` of "none"."""
    if not template.thinking or "reasoning_effort" not in template.source:
        return template
    default_text, none_text, high_text = (
        replace(template, reasoning_effort=effort).render_probe(probes.USER_MESSAGE)
        for effort in (None, "none", "high")
    )
    return (
        replace(template, reasoning_effort="high") if high_text and default_text == none_text != high_text else template
    )


def _link_results_to_calls(messages: list[Message]) -> list[Message]:
    """Number each turn's calls, and give every result the id and name of the call at the same index."""
    linked_messages = []
    calls: list[dict[str, Any]] = []
    result_index = 0
    for message in messages:
        fields: Message = {}
        if message["role"] == "tool":
            name = calls[result_index]["function"]["name"] if result_index < len(calls) else "unknown"
            fields = {"tool_call_id": _format_call_id(result_index), "name": name}
            result_index += 1
        else:
            calls, result_index = message.get("tool_calls") or [], 0
            if calls:
                fields = {"tool_calls": [call | {"id": _format_call_id(index)} for index, call in enumerate(calls)]}
        linked_messages.append(message | fields)
    return linked_messages


def _format_call_id(index: int) -> str:
    return f"call{index + 1:05}"  # Mistral's templates require nine alphanumeric characters


def _read_bundled_template(name: str) -> str:
    return (files("searchtune.models.chat") / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
