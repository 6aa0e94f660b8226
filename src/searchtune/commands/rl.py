"""The `rl` command. It validates the inputs before it loads a model; the RL loop is in `training/rl/grpo.py`."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from searchtune.agent.loop import Agent
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.commands.launch import distributed_command
from searchtune.commands.loaders.grading import build_grading_pipeline, check_gold_answer_lengths
from searchtune.commands.loaders.guardrails import build_guardrail_pools
from searchtune.commands.loaders.objective import IMPLIED_VALUES, inherit_objective
from searchtune.commands.loaders.preference import PreferenceModelLoader
from searchtune.commands.loaders.result_format import load_result_format
from searchtune.commands.loaders.search import get_search_spending, open_search
from searchtune.commands.training_stage import open_training_stage, record_trained_questions
from searchtune.data.decontamination import is_trained_on
from searchtune.data.tasks import read_tasks, split_holdout
from searchtune.evals.runner import run_tasks, summarize_episodes
from searchtune.models.directory import ModelDirectory
from searchtune.report.text import format_spending_lines
from searchtune.rewards.graders.exact_match import Grader
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.search.base import Search
from searchtune.settings.training import RlSettings
from searchtune.training.rl.distillation import check_teacher_kinds, find_teacher, get_reward_weight
from searchtune.training.rl.reference_sources import REFERENCES_FILE, find_references_file
from searchtune.types import Row, Task
from searchtune.utils.files import PathLike, compute_fingerprint
from searchtune.utils.logging import logger


@dataclass(frozen=True)
class ValidationEvaluator:
    tasks: Sequence[Task]
    grading: GradingPipeline
    settings: RlSettings

    def evaluate_agent(self, agent: Agent) -> Row:
        return summarize_episodes(run_tasks(agent, self.tasks, self.grading, self.settings))


@distributed_command
def rl(
    model: PathLike,
    tasks: PathLike,
    search: PathLike | Search,
    out: PathLike,
    eval_tasks: PathLike | None = None,
    grader: Grader | None = None,
    references_from: Sequence[PathLike] = (),
    **settings: Any,
) -> Path:
    """Train with GRPO, and return the model directory. `settings` are the fields of `RlSettings`.

    `references_from` lists runs whose reference rollouts may be copied. They must have the same initial model, tasks,
    search backend and agent settings.
    """
    output_directory = Path(out)
    rl_settings = inherit_objective(RlSettings.parse(settings), output_directory)
    train_tasks = read_tasks(Path(tasks))
    if eval_tasks:
        validation_tasks = read_tasks(Path(eval_tasks))
    else:
        train_tasks, validation_tasks = split_holdout(train_tasks, rl_settings.holdout)
    backend = open_search(search)
    reward = RewardPipeline(rl_settings.reward)
    runtime = rl_settings.runtime
    grading = build_grading_pipeline(
        rl_settings.grading, output_directory, training=True, runtime=runtime, grader=grader
    )
    grading.check_tasks(train_tasks, tasks)
    grading.check_tasks(validation_tasks, eval_tasks or tasks)
    check_gold_answer_lengths(train_tasks, grading, rl_settings, tasks)
    preference = PreferenceModelLoader(rl_settings.preference_model, runtime) if rl_settings.preference_model else None
    initial_model = ModelDirectory.find(model, runtime.needs_weights)
    agent_settings = rl_settings.agent.apply_defaults(
        initial_model.load_agent_settings(), load_result_format(output_directory)
    )
    rl_settings = rl_settings.model_copy(update={"agent": agent_settings})
    toolbox = Toolbox(rl_settings.agent)
    check_teacher_kinds(train_tasks, rl_settings.distill)
    teachers = {name: find_teacher(name, initial_model, rl_settings) for name in rl_settings.distill.teacher_names}

    fingerprints = {
        "model": initial_model.compute_fingerprint(),
        "tasks": compute_fingerprint(train_tasks),
        "eval_tasks": compute_fingerprint(validation_tasks),
        "search": backend.name,
        "tools": toolbox.version,
        "grader": grading.name,
        "reward_functions": reward.version,
        "preference_model": preference.model_fingerprint if preference else "",
        "teachers": compute_fingerprint(
            [
                (kind, teachers[name].compute_fingerprint())
                for kind, name in rl_settings.distill.teachers_by_kind.items()
            ]
        ),
    }
    if rl_settings.reference_model:
        reference_model = ModelDirectory.find(rl_settings.reference_model, runtime.needs_weights)
        fingerprints["reference_model"] = reference_model.compute_fingerprint()
    inputs = {"model": str(model), "tasks": str(tasks), "eval_tasks": str(eval_tasks or "")}
    config = {"stage": "rl", "inputs": inputs, "fingerprints": fingerprints}
    references_file = None
    if not (output_directory / REFERENCES_FILE).exists():
        references_file = find_references_file(references_from, config | rl_settings.dump_all())

    with open_training_stage(config, initial_model, output_directory, rl_settings, IMPLIED_VALUES) as stage:
        if stage.needs_training:
            from searchtune.training.rl.environment import Environment
            from searchtune.training.rl.grpo import train_rl

            conversations = (task.messages for task in train_tasks)
            trained_keys = record_trained_questions(initial_model, conversations, output_directory)
            validation_tasks = _exclude_trained_tasks(validation_tasks, trained_keys, is_explicit=bool(eval_tasks))
            logger.info(f"{len(train_tasks):,} tasks to train on, {len(validation_tasks):,} held out")
            evaluator = ValidationEvaluator(validation_tasks, grading, rl_settings) if validation_tasks else None
            guardrails = build_guardrail_pools(train_tasks, backend, rl_settings)
            environment = Environment(train_tasks, toolbox.build_tools(backend), grading, reward, evaluator, guardrails)
            uses_reward = any(get_reward_weight(task, rl_settings.distill) for task in train_tasks)
            preference_context = preference.open_model() if preference and uses_reward else nullcontext()
            train_rl(
                initial_model, environment, output_directory, rl_settings, preference_context, teachers, references_file
            )
            for line in format_spending_lines(grading.get_spending() + get_search_spending(backend)):
                logger.info(line)
        return stage.publish_model()


def _exclude_trained_tasks(tasks: list[Task], trained_keys: set[str], is_explicit: bool) -> list[Task]:
    """An explicit `eval_tasks` file with only trained questions is a request to evaluate on those, so all remain."""
    untrained_tasks = [task for task in tasks if not is_trained_on(task, trained_keys)]
    if tasks and is_explicit and not untrained_tasks:
        logger.warning(
            "The model is trained on every question in `eval_tasks`, so `eval_accuracy` is training accuracy"
        )
        return tasks
    if trained_count := len(tasks) - len(untrained_tasks):
        logger.info(
            f"{trained_count:,} held-out tasks are excluded from evaluation, since the model is trained on them"
        )
    return untrained_tasks
