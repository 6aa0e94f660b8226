"""Settings of the training commands."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from searchtune.settings.base import PathOrHubId, Proportion, Settings
from searchtune.settings.grading import GradingSettings
from searchtune.settings.reward import RewardSettings
from searchtune.settings.runtime import ModelCommandSettings
from searchtune.settings.services import SpendingSettings


class LoraSettings(Settings):
    """Training a LoRA adapter instead of all weights."""

    rank: Annotated[int, Field(ge=1, le=512)] | None = None
    """The adapter's rank. Unset: train all weights, or the starting model's adapter if it is one."""
    alpha: PositiveInt = 32
    """A new adapter is scaled by alpha / rank."""
    experts: bool = True
    """A new adapter also targets the routed experts of an MoE model."""


class LossSettings(Settings):
    """Off-policy corrections for sampler-trainer mismatch, and optional loss terms."""

    ratio: Literal["token", "sequence", "none"] = "token"
    """Importance ratio: per token, the product over the rollout's tokens, or none."""
    ratio_cap: Annotated[float, Field(ge=1)] | None = 2.0
    """Truncates the importance ratio. 1e9 in effect gives the article's uncapped loss."""
    replay_routing: bool = False
    """In an MoE model, train each token through the experts that the sampler selected."""
    clip_low: Annotated[float, Field(gt=0, le=1)] | None = None
    """PPO clipping: stop decreasing a token's probability once its ratio is below 1 - clip_low."""
    clip_high: PositiveFloat | None = None
    """PPO clipping: stop increasing a token's probability once its ratio is above 1 + clip_high."""
    kl_weight: NonNegativeFloat = 0.0
    """Weight of the KL penalty against the starting model, which then stays in memory."""
    minibatches: PositiveInt = 1
    """Optimizer updates per step, split by group."""


class DistillSettings(Settings):
    """On-policy distillation from a teacher's logprobs of the sampled tokens."""

    teacher: PathOrHubId | None = None
    """A model with the policy's tokenizer, or the URL of a vLLM server that serves one."""
    teachers: dict[str, PathOrHubId] = {}
    """Teachers by task kind: `question`, `rubric`, or a value of the tasks' `kind`. They override `teacher`."""
    weight: PositiveFloat = 1.0
    """Weight of the teacher's term."""
    reward_weight: NonNegativeFloat = 0.0
    """Weight of the reward on tasks with a teacher. Other tasks use only the reward."""
    exact: bool = False
    """Compute the KL over the whole vocabulary, instead of at the sampled tokens. Needs a local teacher."""
    wrong_only: bool = False
    """Apply the teacher's term only to incorrect rollouts."""

    @property
    def teachers_by_kind(self) -> dict[str, str]:
        """`teacher` is the default for the task kinds `question` and `rubric`."""
        defaults = dict.fromkeys(("question", "rubric"), self.teacher) if self.teacher else {}
        return dict(sorted((defaults | self.teachers).items()))

    @property
    def teacher_names(self) -> list[str]:
        return list(dict.fromkeys(self.teachers_by_kind.values()))


class TrainSettings(ModelCommandSettings):
    steps: PositiveInt = 100
    """Training steps. Increase it to extend a finished run."""
    learning_rate: PositiveFloat = 1e-5
    """Peak AdamW learning rate."""
    warmup_steps: NonNegativeInt = 0
    """Learning rate warm-up steps."""
    decay_steps: PositiveInt | None = None
    """The step at which linear decay reaches 10% of the peak learning rate. Unset: no decay."""
    max_grad_norm: PositiveFloat = 1.0
    """Gradient clipping norm."""
    checkpoint_every: PositiveInt = 20
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: PositiveInt = 2
    """Number of recent checkpoints to keep."""
    lora: LoraSettings = LoraSettings()


class SftSettings(TrainSettings):
    batch_size: PositiveInt = 8
    """Conversations per step."""
    rag_baseline: bool = False
    """Also train a plain RAG model on the same conversations, into OUT/rag, as a control for `eval`."""
    grading: SpendingSettings = SpendingSettings()
    """Only Tinker charges for SFT."""


class RlSettings(TrainSettings):
    learning_rate: PositiveFloat = 1e-6
    """Peak AdamW learning rate."""
    warmup_steps: NonNegativeInt = 5
    """Learning rate warm-up steps. AdamW's first updates are its largest, and can collapse a policy."""
    prompts: PositiveInt = 8
    """Tasks per step."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts per task."""
    probe_size: Annotated[int, Field(ge=2)] | None = None
    """Rollouts sampled first. The group is completed and trained on only if they disagree. Unset: `group_size`."""
    candidates: Annotated[int, Field(ge=1, le=16)] = 1
    """Tasks that may be probed for each of `prompts`, until one's rollouts disagree."""
    guessable_weight: Proportion = 0.25
    """Scales the priority of a candidate whose answer is yes or no, or occurs in the question."""
    temperature: PositiveFloat = 1.0
    """Used for both sampling and the loss. Top-p and top-k are always disabled."""
    small_budget_share: Proportion = 0.1
    """Fraction of groups with a reduced search budget, of at least 1."""
    no_search_share: Proportion = 0.05
    """Fraction of question prompts that get `tool_choice` none, and so a budget of 0."""
    unanswerable_share: Proportion = 0.05
    """Fraction of question prompts whose evidence is hidden. Needs an index, and tasks with `gold_ids`."""
    length_divisor: PositiveInt | None = None
    """A constant that normalizes each rollout's loss. Unset: the rollout's length."""
    references: PositiveInt = 1
    """Reference rollouts per task. Preference scores and reference lengths are averaged over them."""
    own_references: bool = False
    """Give each rollout in a group separate reference rollouts."""
    reference_model: PathOrHubId | None = None
    """The frozen model that generates the reference rollouts. Unset: the starting model."""
    preference_model: PathOrHubId | None = None
    """A preference model's directory or URL. Unset: s is 1."""
    rubric_share: Proportion = 0.1
    """Fraction of prompts graded only by rubrics, if both kinds of task exist."""
    eval_every: PositiveInt = 20
    """Steps between evaluations on the validation tasks, with greedy decoding."""
    keep_best: bool = True
    """`model/` gets the checkpoint with the best held-out score, which may be the starting model. False: the last."""
    max_rollbacks: NonNegativeInt = 2
    """Times that a collapsed run returns to a checkpoint and halves its learning rate. At 0, there is no check."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Fraction of tasks held out (at most 256) if there is no validation file."""
    rollouts_mb: PositiveFloat | None = None
    """Size limit of rollouts.jsonl, which then keeps complete groups from across the run. Unset: no limit."""
    skip_settled: Annotated[float, Field(ge=0, le=0.99)] = 0.0
    """Probability of skipping a task whose last group was all correct or all incorrect."""
    max_staleness: Annotated[int, Field(ge=0, le=16)] = 0
    """Start each step's rollouts this many steps early, to overlap with training. 0 is strictly on-policy."""
    sampler_bits: Annotated[int, Field(ge=2, le=16)] | None = None
    """Round the in-process sampler's copy of the weights to this many bits, to simulate quantization."""
    reward: RewardSettings = RewardSettings()
    distill: DistillSettings = DistillSettings()
    loss: LossSettings = LossSettings()
    grading: GradingSettings = GradingSettings()

    @property
    def guardrail_shares(self) -> dict[str, float]:
        return {"no_search": self.no_search_share, "unanswerable": self.unanswerable_share}

    @property
    def probes_groups(self) -> bool:
        return self.candidates > 1 or self.probe_size is not None

    @model_validator(mode="after")
    def _validate_sampling(self) -> Self:
        if (self.probe_size or 0) > self.group_size:
            raise ValueError("`probe_size` cannot be more than `group_size`")
        if sum(self.guardrail_shares.values()) > 1:
            raise ValueError("`no_search_share` and `unanswerable_share` add up to more than 1")
        return self

    @model_validator(mode="after")
    def _validate_minibatches(self) -> Self:
        if self.loss.minibatches > self.prompts:
            raise ValueError("`loss.minibatches` cannot be more than `prompts`")
        return self

    @model_validator(mode="after")
    def _validate_sampler_bits(self) -> Self:
        if self.sampler_bits and (self.runtime.vllm or self.runtime.learner != "local"):
            raise ValueError("`sampler_bits` needs the sampler in this process")
        return self


class ExportSettings(Settings):
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """Precision of the exported weights. `auto` is bf16, unless rounding measurably changes the model."""
