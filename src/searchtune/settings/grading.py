"""Settings of grading, and of the commands that grade saved text."""

from typing import Literal

from pydantic import PositiveInt

from searchtune.settings.base import Settings
from searchtune.settings.reward import RewardSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import ServiceSettings


class GradingSettings(ServiceSettings):
    """The judge, the grader and their spending limits."""

    judge: str | None = None
    """The model that grades answers and text rubrics: `openai:NAME`, ENDPOINT:NAME, a hub id or a directory."""
    grader: str | None = None
    """Grades answers instead of the judge: `exact`, `prose`, `module:object` or `file.py:object`. With neither set:
    `exact` in training, otherwise `prose`."""
    check_citations: bool = True
    """Fail a response that cites, as [3] or [web:3], a result that it did not retrieve."""
    support: Literal["judge", "lexical", "off"] | None = None
    """What checks a response against its passages. Unset: `judge` if there is one, otherwise `lexical`."""


class GradeSettings(GradingSettings):
    runtime: RuntimeSettings = RuntimeSettings()


class PairSettings(ServiceSettings):
    judges: list[str] = []
    """Models that must agree with a pair's label, or the pair is dropped. May be repeated. Unset: only convert."""
    agree: PositiveInt | None = None
    """Number of judges that must agree. Unset: all."""
    runtime: RuntimeSettings = RuntimeSettings()


class RescoreSettings(Settings):
    reward: RewardSettings = RewardSettings()
