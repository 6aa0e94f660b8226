"""Settings of `data demos`."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from searchtune.settings.base import Proportion, Settings
from searchtune.settings.grading import GradingSettings
from searchtune.settings.runtime import ModelCommandSettings


class GuardrailShares(Settings):
    """The fraction of solved questions that is demonstrated again in each guardrail scenario."""

    abstain: Proportion = 0.1
    """The evidence is hidden; the agent searches, then abstains."""
    no_search: Proportion = 0.03
    """Search is forbidden; the agent abstains instead of guessing."""
    given: Proportion = 0.03
    """The user supplies the evidence; the agent does not search."""
    failure: Proportion = 0.05
    """The first search fails and is retried."""
    format: Proportion = 0.05
    """The user requests a list, a table or JSON, in the question or in a follow-up turn."""
    language: Proportion = 0.1
    """The conversation uses one of `languages`. Needs a teacher model."""

    @model_validator(mode="after")
    def _validate_total_share(self) -> Self:
        if sum(self.model_dump().values()) > 1 + 1e-9:
            raise ValueError("the shares add up to more than 1")
        return self


class DemoSettings(ModelCommandSettings):
    model: str | None = None
    """The teacher: `openai:NAME`, ENDPOINT:NAME, a hub id or a directory. Unset: a script that uses `gold_ids`."""
    style: Literal["answer_line", "prose"] = "answer_line"
    """`prose`: cited sentences with no "Answer:" line. Ask for them in `agent.system_prompt` too."""
    fill: bool = False
    """Have the scripted teacher demonstrate the tasks that a teacher `model` fails."""
    limit: PositiveInt | None = None
    """Use only the first N tasks, and N prompts per file in `prompts`."""
    prompts: list[str] = []
    """Files of open-ended prompts, for which the teacher writes style and instruction examples."""
    examples: list[str] = []
    """Conversation files to include unchanged."""
    guardrails: bool = True
    """If false, demonstrate each task unmodified: ignore `shares`, `multi_turn_share` and, except in prose, `cite`."""
    shares: GuardrailShares = GuardrailShares()
    paired: bool = False
    """Keep the ordinary demonstration of a question that gets a guardrail scenario. SFT trains on both in one step."""
    small_budget_share: Proportion = 0.2
    """Fraction of ordinary demonstrations with a smaller, but sufficient, budget."""
    multi_turn_share: Proportion = 0.1
    """Fraction of conversations with several questions."""
    max_turns: Annotated[int, Field(ge=2, le=100)] = 4
    """Maximum questions per multi-turn conversation."""
    cite: bool = True
    """Cite the supporting results, if `agent.result_template` contains `{rank}`."""
    languages: Annotated[list[str], Field(min_length=1)] = ["de", "es", "fr", "pt", "ru", "ar", "hi", "ja", "zh", "sw"]
    """For `shares.language`: English names or two-letter codes."""
    coach: bool = True
    """Add unrecorded rules to a teacher model's prompt. Disable it for a trained agent."""
    samples: Annotated[int, Field(ge=1, le=64)] = 2
    """Maximum teacher attempts per task. The one with the fewest searches is used."""
    spare_searches: NonNegativeInt = 1
    """Searches allowed beyond one per gold passage or hop. At 0, the script abstains after its first miss."""
    require_evidence: bool = True
    """Drop a teacher model's correct answer if its results contain neither the answer nor the gold passages."""
    temperature: NonNegativeFloat = 0.6
    """The teacher model's sampling temperature."""
    grading: GradingSettings = GradingSettings()

    @property
    def judge(self) -> str | None:
        """No rule can check a model's paraphrases, so with `prose` the teacher is the default judge."""
        return self.grading.judge or (self.model if self.style == "prose" else None)
