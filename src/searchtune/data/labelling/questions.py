"""Splits the conversations of a chat log into questions, each with its earlier turns."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from searchtune.types import Message, Task
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.text import compute_question_key

MAX_CONTEXT_TURNS = 10  # without a limit, the output is quadratic in a conversation's length


def split_conversations(tasks: Sequence[Task]) -> list[Task]:
    """Return `tasks`, each preceded by those of its earlier user turns that are not already questions.

    A log with one row per request has every turn as a row, and one with a row per conversation has only the last."""
    conversations = [list(_iterate_turns(task.messages)) for task in tasks]
    known_keys = {compute_conversation_key(turns[-1]) for turns in conversations}
    questions = []
    for task, (*earlier_turns, last_turn) in zip(tasks, conversations, strict=True):
        for messages in earlier_turns:
            if (key := compute_conversation_key(messages)) not in known_keys:
                known_keys.add(key)
                questions.append(Task(compute_fingerprint(messages), messages))
        questions.append(replace(task, messages=last_turn))
    return questions


def compute_conversation_key(messages: list[Message]) -> str:
    """Equal for conversations that differ only in system messages, case, accents and punctuation."""
    keys = [compute_question_key(message["content"]) for message in messages if message["role"] != "system"]
    return compute_fingerprint(keys)


def _iterate_turns(messages: list[Message]) -> Iterator[list[Message]]:
    """Yield the conversation up to each user message, without the logged assistant's tool calls and their results."""
    system_messages = [message for message in messages if message["role"] == "system"]
    visible_messages = [
        {"role": message["role"], "content": message["content"]}
        for message in messages
        if message["role"] in ("user", "assistant") and "tool_calls" not in message
    ]
    user_indices = [index for index, message in enumerate(visible_messages) if message["role"] == "user"]
    for turn_index, message_index in enumerate(user_indices):
        start_index = user_indices[max(0, turn_index - MAX_CONTEXT_TURNS)]
        yield [*system_messages, *visible_messages[start_index : message_index + 1]]
