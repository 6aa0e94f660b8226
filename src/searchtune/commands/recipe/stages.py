"""Runs the individual stages of a recipe. Stages exchange data files and models through `RecipePaths`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from searchtune.commands.demos import demos
from searchtune.commands.evaluate import evaluate
from searchtune.commands.index import index
from searchtune.commands.preference import train_preference
from searchtune.commands.recipe.paths import RecipePaths
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.rl import rl
from searchtune.commands.rubrics import rubrics
from searchtune.commands.sft import RAG_DIRECTORY, sft
from searchtune.commands.synth import generate_questions
from searchtune.data.tasks import read_tasks, serialize_task, split_holdout
from searchtune.models.client import Services
from searchtune.report.text import format_agreement_lines
from searchtune.types import Row, Task
from searchtune.utils.errors import RunError
from searchtune.utils.files import read_log, write_new_rows
from searchtune.utils.funnel import format_titled_funnel
from searchtune.utils.logging import logger
from searchtune.utils.run_directory import has_results


class StageRunner:
    """Has a `run_<stage>` method for each stage of a plan.

    A data stage is skipped once a later stage has consumed its output, because a rerun could add rows that had failed.
    """

    def __init__(self, plan: RecipePlan) -> None:
        self.plan = plan
        self.paths = RecipePaths(plan)
        self.eval_summary: Row = {}

    def run_stage(self, stage: str) -> None:
        getattr(self, f"run_{stage}")()

    def run_world(self) -> None:
        assert self.plan.world
        self.plan.world.write_files(self.paths.get_stage_directory("world"))

    def run_index(self) -> None:
        settings = self.plan.recipe.index.dump_explicit()
        index(self.paths.passage_files, self.paths.get_stage_directory("index"), only=True, **settings)

    def run_synth(self) -> None:
        plan, recipe = self.plan, self.plan.recipe
        train_file = self.paths.train_file
        if self._is_consumed(train_file, "sft") or self._is_consumed(train_file, "rl"):
            return
        settings = recipe.synth.model_copy(update={"test_share": 0} if recipe.data.test else {})
        services = Services(plan.grading, plan.output_directory, recipe.runtime)
        test_file = self.paths.get_task_file("synth", "test")
        summary = generate_questions(
            settings, self.paths.get_search(), train_file, test_file, services, plan.agent, recipe.runtime, recipe.seed
        )
        for kind, funnel in summary["funnels"].items():
            logger.info(format_titled_funnel(f"Attempts at {kind.replace('_', '-')} questions", funnel))
        if not train_file.exists() or not (recipe.data.test or test_file.exists()):
            raise RunError("too few questions passed the checks to train and test on; see docs/synthetic-data.md")

    def run_demos(self) -> None:
        paths, world = self.paths, self.plan.world
        if self._is_consumed(paths.conversations_file, "sft"):
            return
        task_file, _ = self._split_train_validation("demos")
        if world and world.rewrites_demos:  # the generated corpus provides the replies to rubric tasks
            questions = [task for task in read_tasks(task_file) if not task.is_chat]
            task_file = self._write_tasks("demos", "questions", questions)
        summary = demos(task_file, paths.get_search(), paths.demos_file, **self.plan.demos.dump_explicit())
        logger.info(format_titled_funnel("Tasks for demonstrations", summary["funnel"]))
        if world and world.rewrites_demos:
            write_new_rows({paths.conversations_file: world.build_conversations(read_log(paths.demos_file))})

    def run_sft(self) -> None:
        plan, paths = self.plan, self.paths
        sft(plan.recipe.model, paths.conversations_file, paths.get_stage_directory("sft"), **plan.sft.dump_explicit())

    def run_rubrics(self) -> None:
        plan, paths = self.plan, self.paths
        if self._is_consumed(paths.rubric_tasks_file, "rl"):
            return
        settings = {"policy": str(paths.rl_initial_model)} | plan.rubrics.dump_explicit()
        summary = rubrics(plan.recipe.data.prompts or "", paths.rubric_tasks_file, paths.get_search(), **settings)
        logger.info(format_titled_funnel("Prompts for rubrics", summary["funnel"]))

    def run_preference(self) -> None:
        plan, paths = self.plan, self.paths
        output_directory = paths.get_stage_directory("preference")
        settings = plan.preference.dump_explicit()
        summary = train_preference(plan.preference_base_model, paths.pairs_file, output_directory, **settings)
        if lines := format_agreement_lines(summary["held_out"]):
            logger.info(lines[0])

    def run_rl(self, references_from: Sequence[Path] = ()) -> None:
        """`references_from` lists RL directories whose reference rollouts can be reused."""
        plan, paths = self.plan, self.paths
        train_file, validation_file = self._split_train_validation("rl")
        if "rubrics" in plan.stages:
            # The prefix avoids collisions when both files have numeric ids.
            rubric_tasks = [replace(task, id=f"rubrics-{task.id}") for task in read_tasks(paths.rubric_tasks_file)]
            train_tasks, validation_tasks = split_holdout(rubric_tasks, plan.rl.holdout)
            train_file = self._write_tasks("rl", "rl-train", read_tasks(train_file) + train_tasks)
            if validation_file:
                validation_tasks = read_tasks(validation_file) + validation_tasks
                validation_file = self._write_tasks("rl", "rl-validation", validation_tasks)
        search = paths.get_search()
        if plan.rl_search_wrapper:
            search = plan.rl_search_wrapper(search)
        rl(
            paths.rl_initial_model,
            train_file,
            search,
            paths.get_stage_directory("rl"),
            validation_file,
            references_from=references_from,
            **paths.preference_override | plan.rl.dump_explicit(),
        )

    def run_eval(self) -> None:
        paths = self.paths
        models = paths.policy_models
        baseline = list(models)[-2] if len(models) > 1 else "base"
        if "sft" in models and self.plan.sft.rag_baseline:
            rag_model = paths.get_stage_directory("sft") / RAG_DIRECTORY / "model"
            models = {"base": models["base"], "sft-rag": rag_model} | models
        settings: Row = paths.preference_override | {"baseline": baseline} | self.plan.eval.dump_explicit()
        output_directory = paths.get_stage_directory("eval")
        self.eval_summary = evaluate(models, paths.test_sets, paths.get_search(), output_directory, **settings)

    def _is_consumed(self, path: Path, consumer_stage: str) -> bool:
        return path.exists() and has_results(self.paths.get_stage_directory(consumer_stage))

    def _split_train_validation(self, stage: str) -> tuple[Path, Path | None]:
        """Return the training and validation task files. Demonstrations and RL use the same split."""
        train_file, validation_file = self.paths.train_file, self.paths.validation_file
        if validation_file:
            return train_file, validation_file
        train_tasks, validation_tasks = split_holdout(read_tasks(train_file), self.plan.rl.holdout)
        if not validation_tasks:
            return train_file, None
        return self._write_tasks(stage, "train", train_tasks), self._write_tasks(stage, "validation", validation_tasks)

    def _write_tasks(self, stage: str, name: str, tasks: list[Task]) -> Path:
        path = self.paths.get_task_file(stage, name)
        write_new_rows({path: map(serialize_task, tasks)})
        return path
