"""GRPO. `Grpo.train` is the RL loop, and `train_rl` loads its components."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path

from searchtune.models.directory import ModelDirectory
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.graders.turns import get_visible_text
from searchtune.rewards.preference import PreferenceScorer, compute_reference_preferences
from searchtune.rewards.reward import can_invert_ranking, get_penalized_sentences
from searchtune.rewards.support.claims import remove_sentences
from searchtune.rewards.turn_credit import add_turn_advantages
from searchtune.settings.training import RlSettings
from searchtune.training.backends import open_frozen_model, open_trainer
from searchtune.training.checkpoints import CheckpointManager
from searchtune.training.loop import TrainingLoop, open_training_loop
from searchtune.training.protocol import LogprobScorer, Trainer
from searchtune.training.rl.environment import Environment
from searchtune.training.rl.loss_weights import LossWeighting
from searchtune.training.rl.metrics import RolloutMonitor, check_rollback_limit, compute_rollout_metrics, log_rollouts
from searchtune.training.rl.reference_rollouts import ReferenceRollouts, prepare_reference_rollouts
from searchtune.training.rl.rollouts import RolloutCollector, SampledGroup, open_rollout_collector
from searchtune.training.rl.task_sampler import TaskSampler
from searchtune.types import Grade, Group, Row
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.logging import logger
from searchtune.utils.seeds import create_rng
from searchtune.utils.stats import compute_mean


@dataclass(frozen=True)
class Grpo:
    settings: RlSettings
    environment: Environment
    task_sampler: TaskSampler
    collector: RolloutCollector
    references: ReferenceRollouts
    loss_weighting: LossWeighting
    trainer: Trainer
    preference_model: PreferenceScorer | None = None

    def train(self, loop: TrainingLoop, output_directory: Path) -> None:
        settings = self.settings
        monitor = RolloutMonitor()
        if loop.has_pending_metrics:  # the previous run failed while it evaluated its last step
            loop.log_resumed_metrics(self.evaluate_if_due(loop.step))
        if loop.step == 0 and (settings.max_rollbacks or (settings.keep_best and self.environment.evaluator)):
            loop.save_starting_model()

        for step in loop.iterate_steps():
            initial_metrics = self.evaluate_policy("start", completed_steps=0) if step == 1 else {}
            start_time = time.perf_counter()

            # 1. Sample tasks, including those of the next `max_staleness` steps.
            slots_by_step = self.task_sampler.sample_tasks(step)

            # 2. Synchronize weights. This is lazy: an update reaches the sampler before its next use.
            self.collector.sync_weights(completed_steps=step - 1)

            # 3. Collect rollouts. The first `prompts` groups are the batch, and the rest are probes that were tied.
            sampled_groups = self.collector.collect_rollouts(step, slots_by_step)

            # 4. Compute rewards.
            groups = self.compute_rewards(step, sampled_groups)

            # 5. Compute advantages.
            groups = list(map(self.assign_advantages, groups, sampled_groups))
            self.task_sampler.record_outcomes(step, groups)
            metrics: Row = {"sample_seconds": time.perf_counter() - start_time}
            metrics |= compute_rollout_metrics(step, groups, settings)
            monitor.check_grading(step, groups)

            # 6. Update the policy, or return to a checkpoint if it has collapsed.
            metrics |= self.update_policy(groups[: settings.prompts], loop.learning_rate) | initial_metrics
            metrics |= loop.roll_back_if_collapsed(metrics)
            log_rollouts(output_directory, step, groups, settings)
            monitor.warn_on_collapse(step, metrics)
            loop.record_update(metrics)

            # 7. Evaluate. If this fails, `loop` saves a checkpoint with the step's metrics pending.
            loop.log_metrics(self.evaluate_if_due(step))

            # 8. Checkpoint. This is last, because a checkpoint records the length of the metrics log.
            loop.save_checkpoint_if_due()
            if "rollback_step" in metrics and step < settings.steps:
                check_rollback_limit(loop.history.rollback_count, settings)

    def compute_rewards(self, step: int, groups: Sequence[SampledGroup]) -> list[Group]:
        preference_scores = self._compute_preference_scores(groups)

        async def score_group(group_index: int) -> Group:
            rollouts, verdicts = zip(*groups[group_index].rollouts, strict=True)
            reference_lengths = [
                self.references.get_mean_length(rollout.task, rollout.budget, rollout_index)
                for rollout_index, rollout in enumerate(rollouts)
            ]
            rng = create_rng(self.settings.seed, step, group_index, "baseline")
            return await self.environment.reward.compute_rewards(
                rollouts, verdicts, preference_scores[group_index], reference_lengths, rng
            )

        return map_concurrently(score_group, range(len(groups)), len(groups))

    def assign_advantages(self, group: Group, sampled_group: SampledGroup) -> Group:
        """A tied probe keeps advantages of 0, so it costs no backward pass."""
        settings = self.settings.reward
        return group if sampled_group.is_tied else add_turn_advantages(compute_advantages(group, settings), settings)

    def update_policy(self, groups: Sequence[Group], learning_rate: float) -> Row:
        """Run one optimizer step per minibatch, and return the mean metrics."""
        objective = self.loss_weighting.objective
        minibatch_count = self.settings.loss.minibatches
        rows = []
        for index in range(minibatch_count):
            samples, teacher_metrics = self.loss_weighting.compute_loss_weights(groups[index::minibatch_count])
            rows.append(self.trainer.step(samples, learning_rate, objective) | teacher_metrics)
        mean_metrics = {name: compute_mean(row[name] for row in rows) for name in rows[0]}
        return mean_metrics | {"computed_tokens": sum(row["computed_tokens"] for row in rows)}

    def evaluate_if_due(self, step: int) -> Row:
        is_due = step % self.settings.eval_every == 0 or step == self.settings.steps
        return self.evaluate_policy("eval", completed_steps=step) if is_due else {}

    def evaluate_policy(self, prefix: str, completed_steps: int) -> Row:
        """Evaluate with greedy decoding, and return metrics whose names start with `prefix`."""
        if not self.environment.evaluator:
            return {}
        self.collector.sync_weights(completed_steps)
        summary = self.environment.evaluator.evaluate_agent(self.collector.build_agent(temperature=0))
        self.collector.release_device()
        metrics = {f"{prefix}_accuracy": summary["accuracy"], f"{prefix}_calls": summary["calls"]}
        metrics[f"{prefix}_count"] = max(summary["n"], summary["rubrics"]["n"] if summary["rubrics"] else 0)
        if summary["rubrics"]:
            metrics[f"{prefix}_rubric_pass_rate"] = summary["rubrics"]["rate"]
        return metrics

    def _compute_preference_scores(self, groups: Sequence[SampledGroup]) -> list[list[float | None]]:
        """Score only the rollouts whose reward uses it, in one batch, so that a group shares its prompt's prefix."""
        if not self.preference_model:
            return [[None] * len(group.rollouts) for group in groups]
        settings = self.settings
        comparisons = {}
        for group_index, group in enumerate(groups):
            for index, (rollout, verdict) in enumerate(group.rollouts):
                is_graded_response = verdict.grade is not Grade.UNGRADED and rollout.response
                if verdict.grade is Grade.CORRECT or (settings.reward.scores_incorrect_rollouts and is_graded_response):
                    responses = self.references.get_responses(rollout.task, rollout.budget, index)
                    text = get_visible_text(rollout)
                    if sentences := get_penalized_sentences(verdict.support, settings.reward):
                        text = remove_sentences(text, sentences)  # so that they cannot raise the preference score
                    comparisons[group_index, index] = (rollout.task.messages, text, responses)
        scores = compute_reference_preferences(self.preference_model, list(comparisons.values()))
        scores_by_index = dict(zip(comparisons, scores, strict=True))
        return [
            [scores_by_index.get((group_index, index), 0.0) for index in range(len(group.rollouts))]
            for group_index, group in enumerate(groups)
        ]


def train_rl(
    initial_model: ModelDirectory,
    environment: Environment,
    output_directory: Path,
    settings: RlSettings,
    preference_context: AbstractContextManager[PreferenceScorer | None],
    teachers: Mapping[str, ModelDirectory | LogprobScorer],
    references_file: Path | None = None,
) -> None:
    """`preference_context` loads the preference model. It is entered after the reference rollouts' model is freed."""
    if can_invert_ranking(settings.reward):
        logger.warning(
            "With these reward coefficients an incorrect rollout can outrank a correct one; see docs/method.md"
        )
    references = prepare_reference_rollouts(initial_model, environment, output_directory, settings, references_file)
    with ExitStack() as stack:
        trainer = stack.enter_context(open_trainer(initial_model, output_directory, settings))
        reference_policy = None
        if settings.loss.kl_weight:
            reference_policy = stack.enter_context(open_frozen_model(initial_model, output_directory, settings))
        teacher_scorers = {
            name: stack.enter_context(open_frozen_model(teacher, output_directory, settings))
            for name, teacher in teachers.items()
        }
        loss_weighting = LossWeighting(settings, reference_policy, teacher_scorers)
        preference_model = stack.enter_context(preference_context)
        collector = stack.enter_context(open_rollout_collector(trainer, environment, output_directory, settings))
        task_sampler = TaskSampler(environment.tasks, settings, environment.guardrails, references.get_outcome_counts)
        task_sampler.load_outcomes(output_directory, CheckpointManager(output_directory).step)
        loop = stack.enter_context(open_training_loop("rl", trainer, output_directory, settings))
        grpo = Grpo(
            settings, environment, task_sampler, collector, references, loss_weighting, trainer, preference_model
        )
        grpo.train(loop, output_directory)
