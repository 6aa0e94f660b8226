"""On-policy distillation from local and served teachers."""

from statistics import fmean

import pytest
import torch

import searchtune
from searchtune import InputError, RunError
from searchtune.settings.training import RlSettings
from searchtune.training.protocol import Objective
from searchtune.training.rl.distillation import get_teacher_name
from searchtune.training.rl.loss_weights import LossWeighting
from searchtune.training.trainer import LocalTrainer
from searchtune.types import Group, Score, Task, TokenSequence, Trajectory
from tests.support.agents import TASK
from tests.support.commands import read_jsonl, write_rows
from tests.support.gradients import compute_flat_gradient, make_branching_samples
from tests.support.models import (
    compute_reference_logprobs,
    load_causal_lm,
    load_reference_model,
    make_model,
    make_tokenizer,
)
from tests.support.training import run_toy_rl

FP32 = {"device": "cpu", "precision": "fp32"}


@pytest.fixture(scope="module")
def blue_teacher(toy, tmp_path_factory):
    """A teacher that answers blue, which the grader marks incorrect."""
    directory = tmp_path_factory.mktemp("blue")
    rows = [row for row in read_jsonl(toy.data) if "blue" in row["messages"][-1]["content"]]
    data = write_rows(directory / "data.jsonl", rows)
    return searchtune.sft(toy.model, data, directory / "sft", steps=12, learning_rate=3e-3, runtime=FP32)


@pytest.mark.parametrize("reward_weight", [0, 0.5])
def test_the_gradient_is_that_of_the_reverse_kl_and_the_reward(toy, blue_teacher, reward_weight):
    student, teacher = load_reference_model(toy.model / "model"), load_reference_model(blue_teacher)
    rollouts, loss = [], 0
    for completion_ids, advantage in (([5, 6, 7], 1.0), ([5, 9], -1.0)):
        tokens = TokenSequence([1, 2], logprobs=compute_reference_logprobs(student, [1, 2], completion_ids))
        tokens.append_completion(completion_ids)
        rollouts.append(Trajectory(TASK, 1, [], tokens))
        logprobs = (
            student(input_ids=torch.tensor([tokens.ids]))
            .logits[0, 1:-1]
            .log_softmax(-1)[range(len(completion_ids)), completion_ids]
        )
        log_ratios = (
            torch.tensor(compute_reference_logprobs(teacher, [1, 2], completion_ids)) - logprobs.detach()
        ).clamp(-20, 20)
        loss -= (logprobs * reward_weight * advantage).mean() / 2 + (
            logprobs * 2 * log_ratios
        ).sum() / 5  # over all five tokens
    loss.backward()

    settings = RlSettings(distill={"teacher": "teacher", "weight": 2, "reward_weight": reward_weight})
    loss_weighting = LossWeighting(
        settings, teachers={"teacher": LocalTrainer(load_causal_lm(blue_teacher, trainable=False))}
    )
    trainer = LocalTrainer(load_causal_lm(toy.model))
    samples, _ = loss_weighting.compute_loss_weights(
        [Group(rollouts, [Score(1, advantage=1.0), Score(0, advantage=-1.0)])]
    )
    trainer.accumulate_gradients(samples, Objective())
    for name, weight in student.named_parameters():
        torch.testing.assert_close(trainer.optimizer.weights[name].grad, weight.grad, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("wrong_only", [False, True])
def test_the_exact_kl_has_the_gradient_of_its_formula(toy, blue_teacher, wrong_only, monkeypatch):
    monkeypatch.setattr("searchtune.training.forward_backward.HEAD_CHUNK_LOGITS", {"cpu": 20_000})
    student, teacher = load_reference_model(toy.model / "model"), load_reference_model(blue_teacher)
    rollouts = [Trajectory(TASK, 1, [], sample.tokens) for sample in make_branching_samples()]
    scores = [Score(index % 2) for index in range(len(rollouts))]
    divergences = []
    for rollout in rollouts[:: 1 + wrong_only]:
        ids, positions = torch.tensor([rollout.tokens.ids]), torch.tensor(rollout.tokens.completion_indices) - 1
        logprobs, teacher_logprobs = (
            (model(ids).logits[0, positions] / 0.7).log_softmax(-1) for model in (student, teacher)
        )
        divergences.append((logprobs.exp() * (logprobs - teacher_logprobs.detach())).sum(-1))
    mean_divergence = torch.cat(divergences).mean()
    expected = compute_flat_gradient(2 * mean_divergence * len(divergences) / len(rollouts), student)

    distill = {"teacher": "teacher", "weight": 2, "exact": True, "wrong_only": wrong_only}
    teachers = {"teacher": LocalTrainer(load_causal_lm(blue_teacher, trainable=False))}
    loss_weighting = LossWeighting(RlSettings(distill=distill, temperature=0.7), teachers=teachers)
    trainer = LocalTrainer(load_causal_lm(toy.model))
    samples, _ = loss_weighting.compute_loss_weights([Group(rollouts, scores)])
    metrics = trainer.accumulate_gradients(samples, loss_weighting.objective)
    gradient = torch.cat([weight.grad.flatten() for weight in trainer.optimizer.weights.values()])
    assert (gradient - expected).norm() < 1e-3 * expected.norm()
    assert metrics["teacher_kl"] == pytest.approx(mean_divergence.item(), rel=1e-3)


def test_the_exact_kl_needs_a_local_teacher(toy, tmp_path):
    with pytest.raises(InputError, match="needs a teacher in this process"):
        run_toy_rl(toy, tmp_path, distill={"teacher": "http://127.0.0.1:9", "exact": True})


@pytest.mark.parametrize("length_divisor", [None, 100])
def test_a_step_without_graded_rollouts_has_no_samples(length_divisor):
    group = Group([Trajectory(TASK, 1, [])] * 2, [Score(None)] * 2)
    assert LossWeighting(RlSettings(length_divisor=length_divisor)).compute_loss_weights([group]) == ([], {})


def test_the_student_follows_the_teacher_and_needs_no_references(toy, blue_teacher, tmp_path):
    run_toy_rl(toy, tmp_path, steps=12, prompts=3, group_size=8, distill={"teacher": blue_teacher})
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert fmean(row["base"] for row in metrics[-3:]) < 0.15 < 0.3 < metrics[0]["base"]
    assert fmean(row["teacher_kl"] for row in metrics[-3:]) < metrics[0]["teacher_kl"] / 2
    assert not (tmp_path / "references.jsonl").exists()
    with pytest.raises(InputError, match="`teachers` has changed"):
        run_toy_rl(toy, tmp_path, steps=13, prompts=3, group_size=8, distill={"teacher": toy.model})


def test_a_task_gets_the_teacher_of_its_most_specific_kind():
    distill = RlSettings(distill={"teachers": {"rubric": "style", "maths": "sums"}}).distill
    tasks = [TASK, Task("m", [], ["1"], {"kind": "maths"}), Task("r", [], extra={"kind": "poem"})]
    assert [get_teacher_name(task, distill) for task in tasks] == [None, "sums", "style"]
    assert get_teacher_name(TASK, distill.model_copy(update={"teacher": "any"})) == "any"


def test_tasks_without_a_teacher_learn_from_the_reward(toy, blue_teacher, tmp_path):
    rows = [
        row | {"id": f"{kind}{index}", "kind": kind} for index, row in enumerate(read_jsonl(toy.tasks)) for kind in "ab"
    ]
    tasks, output_directory = write_rows(tmp_path / "tasks.jsonl", rows), tmp_path / "rl"
    searchtune.rl(
        toy.model,
        tasks,
        toy.index,
        output_directory,
        steps=1,
        prompts=12,
        group_size=2,
        distill={"teachers": {"a": blue_teacher}},
    )
    assert {row["task_id"][0] for row in read_jsonl(output_directory / "references.jsonl")} == {"b"}
    with pytest.raises(InputError, match="no task has the kind 'c'; the kinds are a, b, question"):
        searchtune.rl(toy.model, tasks, toy.index, tmp_path / "other", distill={"teachers": {"c": blue_teacher}})


def test_a_served_teacher_matches_a_local_one(toy, blue_teacher, vllm, tmp_path):
    server, settings = vllm(blue_teacher), {"runtime": FP32, "agent": {"context_tokens": 2000}}
    for name, teacher in (("served", server.address), ("local", blue_teacher)):
        run_toy_rl(toy, tmp_path / name, steps=1, distill={"teacher": teacher}, **settings)
    served, local = (read_jsonl(tmp_path / name / "metrics.jsonl")[0] for name in ("served", "local"))
    for name in ("teacher_kl", "grad_norm"):
        assert served[name] == pytest.approx(local[name], rel=1e-3) != 0
    server.queued_responses.append((200, {"choices": [{"prompt_logprobs": None}]}))
    with pytest.raises(RunError, match="lacks the log-probabilities"):
        run_toy_rl(toy, tmp_path / "served", steps=2, distill={"teacher": server.address}, **settings)


def test_a_teacher_that_cannot_score_the_policy_is_rejected(toy, blue_teacher, vllm, tmp_path):
    other_tokenizer_model = make_model(
        tmp_path / "other", tokenizer=make_tokenizer(special=("<|im_start|>", "<|x|>", "<|im_end|>"))
    )
    short_context_model, address = (
        make_model(tmp_path / "short", max_position_embeddings=128),
        vllm(blue_teacher).address,
    )
    for message, teacher, settings in (
        ("different tokenizer", other_tokenizer_model, {}),
        ("different tokenizer", vllm(other_tokenizer_model).address, {}),
        ("at most 128 tokens", short_context_model, {}),
        ("must be 1", address, {"temperature": 0.7}),
        ("a separate server", address, {"runtime": {"vllm": f"{address}/v1"}}),
    ):
        with pytest.raises(InputError, match=message):
            run_toy_rl(toy, tmp_path / "rl", distill={"teacher": teacher}, **settings)
    assert not (tmp_path / "rl").exists()
