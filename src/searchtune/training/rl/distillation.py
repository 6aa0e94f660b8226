"""On-policy distillation: assigns a teacher to each task and validates it, without loading weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from searchtune.models.directory import ModelDirectory
from searchtune.rewards.preference import is_http_url
from searchtune.settings.training import DistillSettings, RlSettings
from searchtune.types import Task
from searchtune.utils.errors import InputError

if TYPE_CHECKING:
    from searchtune.inference.vllm import VllmScorer


def get_teacher_name(task: Task, settings: DistillSettings) -> str | None:
    teachers = settings.teachers_by_kind
    return next((teachers[kind] for kind in _list_task_kinds(task) if kind in teachers), None)


def get_reward_weight(task: Task, settings: DistillSettings) -> float:
    return settings.reward_weight if get_teacher_name(task, settings) else 1.0


def check_teacher_kinds(tasks: Sequence[Task], settings: DistillSettings) -> None:
    kinds = {kind for task in tasks for kind in _list_task_kinds(task)}
    if unknown_kinds := sorted(settings.teachers.keys() - kinds):
        raise InputError(
            f"`distill.teachers`: no task has the kind {unknown_kinds[0]!r}; "
            f"the kinds are {', '.join(sorted(kinds)[:20])}"
        )


def find_teacher(name: str, student: ModelDirectory, settings: RlSettings) -> "ModelDirectory | VllmScorer":
    """Resolve `name`, a model or a vLLM server's URL, and check that it can score the tokens of `student`."""
    from searchtune.inference.vllm import VllmScorer, get_server_root
    from searchtune.models.config import ModelConfig

    student_config = ModelConfig(student, settings.agent)
    teacher: ModelDirectory | VllmScorer
    if settings.distill.exact and (is_http_url(name) or settings.runtime.learner != "local"):
        raise InputError(f"{name}: `distill.exact` needs a teacher in this process, since a service returns no logits")
    if is_http_url(name):
        if settings.temperature != 1:
            raise InputError(f"{name}: a server scores tokens at temperature 1, so `temperature` must be 1")
        teacher = VllmScorer(name, settings.runtime)
        if teacher.address in map(get_server_root, settings.runtime.vllm):
            raise InputError(f"{name}: receives the policy's weights, so the teacher needs a separate server")
        has_same_tokenizer = teacher.has_tokenizer(student_config.chat.tokenizer)
        context_tokens = teacher.context_tokens - 1
    else:
        teacher = ModelDirectory.find(name, settings.runtime.needs_weights)
        teacher_config = ModelConfig(teacher, settings.agent)
        has_same_tokenizer = teacher_config.chat.tokenizer.get_vocab() == student_config.chat.tokenizer.get_vocab()
        context_tokens = teacher_config.context_tokens
    if not has_same_tokenizer:
        raise InputError(f"{name}: has a different tokenizer from the policy, so it cannot score the policy's tokens")
    if context_tokens < student_config.context_tokens:
        raise InputError(f"{name}: accepts at most {context_tokens} tokens; lower `agent.context_tokens` to that")
    return teacher


def _list_task_kinds(task: Task) -> list[str]:
    """Return the kinds of `task`, the most specific first."""
    general_kind = "rubric" if task.is_chat else "question"
    return [str(task.extra["kind"]), general_kind] if "kind" in task.extra else [general_kind]
