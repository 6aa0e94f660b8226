"""Messages that are rendered through a chat template to infer its format, and markers that locate their parts."""

from searchtune.types import Message, ToolCall, ToolSchema, Turn

NAME, KEY, VALUE, CONTENT, REASONING, QUESTION, RESULT = (
    f"searchtune_probe_{part}" for part in ("name", "key", "value", "content", "reasoning", "question", "result")
)
CALL = ToolCall(NAME, {KEY: VALUE})
USER_MESSAGE: Message = {"role": "user", "content": QUESTION}
ANSWER_MESSAGE = Turn(CONTENT).to_message()
CALL_MESSAGE = Turn(calls=[CALL]).to_message()
RESULT_MESSAGE: Message = {"role": "tool", "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {KEY: {"type": "string", "description": "?"}}, "required": [KEY]}
TOOLS: list[ToolSchema] = [
    {"type": "function", "function": {"name": NAME, "description": "?", "parameters": _PARAMETERS}}
]
