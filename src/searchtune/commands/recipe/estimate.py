"""Estimates the calls, tokens and dollars of each stage of a plan, without running a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.recipe.workload import count_workload
from searchtune.data.synthesis.drafts import Kind
from searchtune.data.synthesis.generator import SINGLE_SOLVER_RUNS
from searchtune.data.synthesis.mixture import compute_target_counts
from searchtune.data.synthesis.reference_writer import PASSAGE_COUNT
from searchtune.data.synthesis.review import COVERAGE_PASSAGES, REVIEW_PASSAGES
from searchtune.models.client import Services, match_endpoint_model
from searchtune.models.client.pricing import find_cost_function
from searchtune.search.excerpt import estimate_token_count
from searchtune.settings.grading import GradingSettings
from searchtune.types import Row, Usage

# Assumptions, for a strong writer and teacher. `run --pilot` measures the real figures.
DRAFT_ACCEPTANCE_RATE = 0.8
CHAIN_ACCEPTANCE_RATE = 0.5
SAMPLES_PER_DEMONSTRATION = 1.3
SEARCHES_PER_EPISODE = 1.5
SEARCH_CALL_TOKENS = 30
QUESTION_TOKENS = 150  # with the tool schema
TITLE_TOKENS = 15
RESPONSE_TOKENS = 100
INSTRUCTION_TOKENS = 400
RUBRICS_PER_PROMPT = 3


@dataclass(frozen=True)
class _Demand:
    """Requests of one role to one model or search backend, and the tokens of each request."""

    role: str
    service: str
    calls: float
    input_tokens: float = 0
    output_tokens: float = 0


def estimate_usage(plan: RecipePlan, passage_tokens: float | None) -> list[Row]:
    """Return one row per stage, role and service. `passage_tokens` is the corpus mean, or None if it is unknown."""
    estimator = _DemandEstimator(plan, passage_tokens)
    rows = []
    for stage in plan.stages:
        demands = sorted(estimator.list_demands(stage), key=_get_group_key)
        for (_, role, service), group in groupby(demands, key=_get_group_key):
            totals = [
                (demand.calls, demand.calls * demand.input_tokens, demand.calls * demand.output_tokens)
                for demand in group
            ]
            calls, input_tokens, output_tokens = (round(sum(column)) for column in zip(*totals, strict=True))
            if calls:
                row = {"stage": stage, "role": role, "service": service, "calls": calls}
                row |= {"input_tokens": input_tokens, "output_tokens": output_tokens}
                rows.append(row | {"dollars": _compute_cost(plan, row)})
    return rows


def _get_group_key(demand: _Demand) -> tuple[bool, str, str]:
    return demand.role == "search", demand.role, demand.service


def _compute_cost(plan: RecipePlan, row: Row) -> float | None:
    """Return None if the service charges an unknown price. Ignores prompt caching, so this errs upwards."""
    if row["role"] == "search":
        price = plan.search_settings.price if plan.search_settings else 0
        return None if price is None else row["calls"] * price / 1000
    grading = plan.get_grading_settings(row["stage"])
    model, url, name = row["service"], "", ""
    if match_endpoint_model(model):
        url, name, _ = Services(grading, plan.output_directory).client(model).model.identity
    elif model not in grading.prices:
        return None if model.startswith("tinker:") else 0
    configured_price = grading.prices.get(model)
    if row["role"] == "training":
        price = configured_price.training if configured_price else None
        return None if price is None else row["input_tokens"] * price / 1e6
    cost_function = find_cost_function(name, url, configured_price)
    # Priced as one mean request, since list prices rise with a request's length.
    mean_usage = Usage(row["input_tokens"] // row["calls"], row["output_tokens"] // row["calls"])
    return row["calls"] * cost_function(mean_usage) if cost_function else None


class _DemandEstimator:
    def __init__(self, plan: RecipePlan, passage_tokens: float | None) -> None:
        agent = plan.agent
        self._plan = plan
        self._workload = count_workload(plan)
        text_tokens = agent.call_tokens or agent.results * agent.result_tokens
        self._passage_tokens = passage_tokens or text_tokens / agent.results
        self._result_tokens = min(text_tokens, agent.results * self._passage_tokens) + agent.results * TITLE_TOKENS
        self._prompt_tokens = estimate_token_count(agent.prompt_template) + QUESTION_TOKENS
        self._searches = min(agent.budget, SEARCHES_PER_EPISODE)

    def list_demands(self, stage: str) -> Iterator[_Demand]:
        if estimate_stage := getattr(self, f"_estimate_{stage}", None):
            yield from estimate_stage()

    def _estimate_synth(self) -> Iterator[_Demand]:
        settings = self._plan.recipe.synth
        solvers = list(dict.fromkeys(settings.solvers or filter(None, [settings.writer])))

        def build_demands(role: str, count: float, passage_count: int) -> Iterator[_Demand]:
            input_tokens = INSTRUCTION_TOKENS + passage_count * (TITLE_TOKENS + self._passage_tokens)
            for model in solvers if role == "solver" else filter(None, [settings.writer]):
                yield _Demand(role, model, count, input_tokens, RESPONSE_TOKENS)

        yield from build_demands(
            "solver", settings.count * settings.unanswerable / DRAFT_ACCEPTANCE_RATE, COVERAGE_PASSAGES
        )
        for kind, count in compute_target_counts(settings).items():
            draft_count = count / (CHAIN_ACCEPTANCE_RATE if kind is Kind.MULTI_HOP else DRAFT_ACCEPTANCE_RATE)
            review_count = (count + draft_count) / 2  # rules drop about half of the failures before any solver
            if kind is Kind.MULTI_HOP:
                link_count = (settings.min_links + settings.max_links) / 2
                episode_count = review_count * (SINGLE_SOLVER_RUNS if len(solvers) == 1 else 1)
                yield from build_demands("writer", draft_count * (link_count + 2), REVIEW_PASSAGES)
                for solver in solvers:
                    yield from self._estimate_episodes("solver", solver, episode_count, link_count)
                continue
            yield from build_demands("writer", draft_count, PASSAGE_COUNT)
            yield from build_demands(
                "solver", review_count, COVERAGE_PASSAGES if kind is Kind.UNCOVERED else REVIEW_PASSAGES
            )
            if kind is Kind.MULTI_PASSAGE:  # each of its two passages is left out once
                yield from build_demands("solver", 2 * review_count, 1)

    def _estimate_demos(self) -> Iterator[_Demand]:
        settings, task_count = self._plan.demos, self._workload.demo_tasks
        if not settings.model:
            return
        variant_share = settings.guardrails * sum(settings.shares.dump_all().values())
        scenario_count = task_count * (1 + variant_share + (1 - variant_share) * settings.small_budget_share)
        episode_count = scenario_count * min(SAMPLES_PER_DEMONSTRATION, settings.samples)
        translation_count = task_count * settings.guardrails * settings.shares.language
        yield from self._estimate_episodes("teacher", settings.model, episode_count)
        yield _Demand("teacher", settings.model, translation_count, QUESTION_TOKENS, SEARCH_CALL_TOKENS)
        yield from self._estimate_grading(settings.grading, episode_count, settings.judge)

    def _estimate_sft(self) -> Iterator[_Demand]:
        settings = self._plan.sft
        yield self._estimate_training("sft", settings.steps * settings.batch_size * (1 + settings.rag_baseline))

    def _estimate_rubrics(self) -> Iterator[_Demand]:
        """The writer researches, then drafts. The judge reviews the drafts, and checks each on every reply."""
        settings, prompt_count = self._plan.rubrics, self._workload.rubric_prompts
        writer = settings.model or ""
        reply_count = 1 + 2 + settings.samples  # the reference, the trivial replies and the samples
        request_tokens = INSTRUCTION_TOKENS + QUESTION_TOKENS + RESPONSE_TOKENS
        yield from self._estimate_episodes("writer", writer, prompt_count)
        yield _Demand("writer", writer, 3 * prompt_count, request_tokens + self._result_tokens, 3 * RESPONSE_TOKENS)
        yield from self._estimate_episodes(
            "policy", settings.policy or self._get_policy_name("rubrics"), prompt_count * settings.samples
        )
        judge_calls = prompt_count * reply_count * RUBRICS_PER_PROMPT
        yield _Demand("judge", settings.grading.judge or writer, judge_calls, request_tokens, RESPONSE_TOKENS)

    def _estimate_rl(self) -> Iterator[_Demand]:
        settings, workload = self._plan.rl, self._workload
        graded_count = workload.rl_rollouts + workload.validation_episodes
        yield from self._estimate_episodes(
            "policy", self._get_policy_name("rl"), graded_count + workload.reference_rollouts
        )
        yield self._estimate_training("rl", workload.rl_rollouts)
        yield from self._estimate_grading(settings.grading, graded_count, settings.grading.judge)

    def _estimate_eval(self) -> Iterator[_Demand]:
        plan, settings, task_count = self._plan, self._plan.eval, self._workload.test_tasks
        agent_count = 1 + len({"sft", "rl"}.intersection(plan.stages))
        rag_count = agent_count * settings.rag_baseline + ("sft" in plan.stages and plan.sft.rag_baseline)
        # Each of these suites runs about one more episode for each task.
        suite_count = len({"abstention", "tool_calls", "language"} & {*settings.suites}) + 3 * (
            "all" in settings.suites
        )
        agent_episodes = task_count * agent_count * (max(1, len(settings.budgets)) + suite_count)
        rag_episodes = task_count * rag_count * (1 + suite_count)
        policy = self._get_policy_name("eval")
        yield from self._estimate_episodes("policy", policy, agent_episodes)
        yield _Demand("policy", policy, rag_episodes, self._prompt_tokens + self._result_tokens, RESPONSE_TOKENS)
        yield self._estimate_searches(rag_episodes)
        yield from self._estimate_grading(settings.grading, agent_episodes + rag_episodes, settings.grading.judge)
        if settings.grading.judge and {"all", "side_by_side"} & {*settings.suites}:
            order_count = 2 * task_count * (agent_count + rag_count - 1)
            request_tokens = INSTRUCTION_TOKENS + 2 * self._count_episode_tokens()
            yield _Demand("judge", settings.grading.judge, order_count, request_tokens, RESPONSE_TOKENS)

    def _estimate_episodes(
        self, role: str, model: str, count: float, searches: float = SEARCHES_PER_EPISODE
    ) -> Iterator[_Demand]:
        """Each turn resends the earlier ones, which is half of the results on average."""
        searches = min(searches, self._plan.agent.budget)
        input_tokens = self._prompt_tokens + searches / 2 * (SEARCH_CALL_TOKENS + self._result_tokens)
        output_tokens = (searches * SEARCH_CALL_TOKENS + RESPONSE_TOKENS) / (searches + 1)
        yield _Demand(role, model, count * (searches + 1), input_tokens, output_tokens)
        yield self._estimate_searches(count * searches)

    def _estimate_searches(self, count: float) -> _Demand:
        search = self._plan.search_settings
        return _Demand("search", search.provider if search else "local index", count)

    def _estimate_grading(self, settings: GradingSettings, count: float, judge: str | None) -> Iterator[_Demand]:
        if judge and not settings.grader:
            yield _Demand("judge", judge, count, INSTRUCTION_TOKENS + 2 * RESPONSE_TOKENS, RESPONSE_TOKENS)
        if judge and settings.support in (None, "judge"):
            request_tokens = INSTRUCTION_TOKENS + self._searches * self._result_tokens + RESPONSE_TOKENS
            yield _Demand("judge", judge, count, request_tokens, RESPONSE_TOKENS)

    def _estimate_training(self, stage: str, sequence_count: float) -> _Demand:
        return _Demand("training", self._get_policy_name(stage), sequence_count, self._count_episode_tokens())

    def _count_episode_tokens(self) -> float:
        return self._prompt_tokens + self._searches * (SEARCH_CALL_TOKENS + self._result_tokens) + RESPONSE_TOKENS

    def _get_policy_name(self, stage: str) -> str:
        model = self._plan.recipe.model
        if getattr(self._plan, stage).runtime.learner == "tinker":
            return f"tinker:{model}"
        return model if match_endpoint_model(model) else "local model"
