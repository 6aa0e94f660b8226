"""Serializes logged rollouts for browser.js: turns, training status, reward terms and grader reasons."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from searchtune.agent.loop import SEARCH_FIRST_TEMPLATE
from searchtune.report.reward_terms import explain_group_advantages, iter_reward_terms
from searchtune.report.sample import get_outcome
from searchtune.report.stages import ReportStage
from searchtune.rewards.graders.citations import (
    RetrievedSources,
    escape_subscripts,
    extract_citations,
    extract_shown_passages,
)
from searchtune.rewards.graders.turns import (
    count_prompt_messages,
    get_generated_turns,
    get_result_ids,
    join_assistant_text,
)
from searchtune.settings.reward import RewardSettings
from searchtune.types import Grade, Message, Row
from searchtune.utils.errors import InputError

_EPISODE_FIELDS = (
    *("budget", "stop_reason", "calls", "invalid_calls", "failures", "length", "reference_length"),
    *("reason", "rubrics", "support", "citation_precision", "citation_recall"),
)


def serialize_groups(stage: ReportStage, groups: list[list[Row]]) -> list[Row]:
    skipped_steps = {row["step"] for row in stage.metrics if row.get("skipped_updates")}
    reward_settings = RewardSettings.parse(stage.config.get("reward", {}), str(stage.directory))
    serialized = []
    for rows in groups:
        try:
            serialized.append(
                _serialize_rl_group(rows, stage, reward_settings, skipped_steps)
                if stage.kind == "rl"
                else _serialize_eval_group(rows)
            )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            cause = f"a line of the task {rows[0]['task_id']!r} has missing or invalid fields ({error!r})"
            raise InputError(f"{stage.rollouts.path}: {cause}") from None
    return serialized


def _serialize_rl_group(
    rows: list[Row], stage: ReportStage, reward_settings: RewardSettings, skipped_steps: set[int]
) -> Row:
    distill = stage.config.get("distill", {})
    has_auxiliary_loss = bool(
        stage.config.get("loss", {}).get("kl_weight") or distill.get("teacher") or distill.get("teachers")
    )
    rollouts = [
        {
            "name": f"Rollout {number}",
            "reward": row["reward"],
            "terms": list(iter_reward_terms(row, rows, reward_settings, stage.has_preference_model)),
        }
        | _get_training_status(row, rows, row["step"] in skipped_steps, has_auxiliary_loss)
        | _serialize_episode(row)
        for number, row in enumerate(rows, 1)
    ]
    return _serialize_task(rows[0]) | {"rollouts": rollouts, "note": explain_group_advantages(rows, reward_settings)}


def _serialize_eval_group(rows: list[Row]) -> Row:
    """The last row wins, since failed episodes are retried. One model name may have several weight versions."""
    latest = {(row["model"], row["weights"], row["budget"]): row for row in rows}
    version_counts = Counter(model for model, _, _ in latest)
    rollouts = [
        {
            "name": model if version_counts[model] == 1 else f"{model} ({weights[:8]}, budget {budget})",
            "notes": _build_notes(row),
        }
        | _serialize_episode(row)
        for (model, weights, budget), row in latest.items()
    ]
    # A RAG baseline has its own system prompt, so the group shows an agent's if there is one.
    agent_row = next((row for row in rows if not _split_prompt(row["messages"])[2]), rows[0])
    return _serialize_task(agent_row) | {"rollouts": rollouts}


def _split_prompt(messages: list[Message]) -> tuple[list[Message], str, list[Message]]:
    """Return the history, the question, and the results that `agent.search_first` prepended as a tool message."""
    *history, message = messages[: count_prompt_messages(messages)]
    text = _to_text(message["content"])
    if "result_ids" not in message:
        return history, text, []
    prefix, separator = SEARCH_FIRST_TEMPLATE.removesuffix("{question}").split("{results}")
    results, _, question = text.removeprefix(prefix).partition(separator)
    return history, question, [message | {"role": "tool", "content": results}]


def _serialize_task(row: Row) -> Row:
    history, question, _ = _split_prompt(row["messages"])
    fields = {
        name: row.get(name) for name in ("step", "tasks", "suite", "task_id", "answers", "answerable", "may_call")
    }
    return fields | {"question": question, "prompt": list(_serialize_turns(history))}


def _serialize_episode(row: Row) -> Row:
    if row.get("suite") in ("language", "tool_calls"):  # these suites have no grader
        row = row | {"reason": "", "rubrics": []}
    messages = row["messages"]
    turns = list(_serialize_turns(_split_prompt(messages)[2] + get_generated_turns(messages)))
    if sentences := row.get("unsupported_sentences"):
        for turn in turns:
            if turn["kind"] == "assistant":
                turn["segments"] = _split_on_sentences(turn["text"], sentences)
    fields = {name: row.get(name) for name in _EPISODE_FIELDS}
    return fields | {"outcome": get_outcome(row), "turns": turns, "cited_passages": _find_cited_passages(messages)}


def _find_cited_passages(messages: list[Message]) -> list[tuple[int, str]]:
    """Return (rank, text) for each result that the reply cites, in rank order."""
    sources = RetrievedSources(get_result_ids(messages))
    citations = extract_citations(escape_subscripts(join_assistant_text(messages), sources))
    ranks = sorted(set(map(sources.get_rank, citations)) - {0})
    passages = extract_shown_passages(messages)
    return [(rank, passages[rank - 1]) for rank in ranks]


def _split_on_sentences(text: str, sentences: list[str]) -> list[str]:
    """Return segments that concatenate to `text`. Those at odd indices are occurrences of `sentences`."""
    alternatives = map(re.escape, sorted(sentences, key=len, reverse=True))
    return re.split(f"({'|'.join(alternatives)})", text)


def _build_notes(row: Row) -> list[str]:
    notes = {
        f"gold-passage recall {row.get('recall') or 0:.0%}": "recall" in row,
        f"wrote {row.get('wrong_language')}, not {row.get('language')}": row.get("wrong_language"),
        "correct answer, but an unmet rubric": (row["answer_grade"], row.get("rubric_grade"))
        == (Grade.CORRECT, Grade.INCORRECT),
        "wrote a call as text": row.get("calls_as_text"),
        f"{row.get('seconds') or 0:.1f}\N{NO-BREAK SPACE}s": "seconds" in row,
    }
    return [note for note, is_applicable in notes.items() if is_applicable]


def _serialize_turns(messages: list[Message]) -> Iterator[Row]:
    for message in messages:
        text = _to_text(message.get("content"))
        if message["role"] != "assistant":
            yield {"kind": message["role"], "text": text, "ids": message.get("result_ids")}
            continue
        if thinking := message.get("reasoning_content"):
            yield {"kind": "thinking", "text": _to_text(thinking)}
        if text or not message.get("tool_calls"):
            yield {"kind": "assistant", "text": text}
        for call in message.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            is_query = isinstance(arguments, dict) and list(arguments) == ["query"]
            yield {"kind": "call", "tool": name, "text": _to_text(arguments["query"] if is_query else arguments)}


def _to_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _get_training_status(row: Row, group: list[Row], is_step_skipped: bool, has_auxiliary_loss: bool) -> Row:
    """Whether the rollout's sampled tokens contributed a gradient. Mirrors `training.rl.loss_weights`."""
    causes = {
        "it was not graded": row["base"] is None,
        "the rest of its group was not graded": sum(member["base"] is not None for member in group) < 2,
        "its advantage is 0": not row["advantage"] and not has_auxiliary_loss,
        "the step's gradient was not finite": is_step_skipped,
    }
    cause = next((cause for cause, is_applicable in causes.items() if is_applicable), None)
    return {"advantage": row["advantage"], "trained": cause is None, "untrained_because": cause}
