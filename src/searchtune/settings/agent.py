"""Settings of the agent and its search tool."""

import shlex
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from searchtune.settings.base import ONE_OR_MANY, Settings
from searchtune.utils.errors import InputError

SEARCH_INSTRUCTION = "Search for what you do not know, and trust only what the results say."
SEARCH_FIRST_INSTRUCTION = "The search has been run, and you cannot search again. Trust only what the results say."
SYSTEM_PROMPT = (
    f"Answer the user's question. {SEARCH_INSTRUCTION} "
    'End with one line, "Answer: " and the answer alone, or "Answer: I don\'t know".'
)
BUDGET_SENTENCE = "Searches allowed: {budget}."
TOOL_NAME_PATTERN = r"^[A-Za-z0-9_-]{1,64}$"


def _remove_empty_paths(paths: list[str]) -> list[str]:
    return [path for path in paths if path]


class ResultSettings(Settings):
    """How much of each search the agent is shown."""

    results: Annotated[int, Field(ge=1, le=10)] = 10
    """Results per search."""
    call_tokens: Annotated[int, Field(ge=8)] | None = None
    """Estimated tokens that one search's results share, best first. Unset: 128 times `results`."""
    result_tokens: Annotated[int, Field(ge=8)] = 128
    """Instead of `call_tokens`: show one window of this many estimated tokens from each result."""

    def model_post_init(self, context: Any) -> None:
        # Saved settings always have `result_tokens`, so a model saved without `call_tokens` keeps its windows.
        if self.call_tokens is None and "result_tokens" not in self.model_fields_set:
            object.__setattr__(self, "call_tokens", self.results * self.result_tokens)


class AgentSettings(ResultSettings):
    """The agent's prompt and limits. They are saved with a trained model, and become its defaults."""

    system_prompt: str = SYSTEM_PROMPT
    """The system prompt. `{budget}` is substituted; if it is absent, a budget sentence is appended."""
    no_search_notice: str | None = None
    """Appended to the system prompt if the budget is 0. A small model learns a sentence far sooner than one digit."""
    tool_name: Annotated[str, Field(pattern=TOOL_NAME_PATTERN)] = "search_web"
    """The name in the search tool's schema."""
    tool_description: str = "Search for passages."
    """The description in the search tool's schema."""
    result_template: Annotated[str, Field(pattern=r"\{text\}")] = "{title}: {text}"
    """Template of one search result, with `{rank}`, `{id}`, `{title}`, `{url}` and `{text}`."""
    partial_match_notice: Annotated[str, Field(pattern=r"^[^\r\n]+$")] | None = None
    """Appended if no result has every word of the query. A small model otherwise accepts a similar name."""
    open_page: bool = False
    """Add a tool that reads a result's full page. Each call counts against `budget`."""
    tools: Annotated[list[str], ONE_OR_MANY, AfterValidator(_remove_empty_paths)] = []
    """Typed Python functions to add as tools: `module:function` or `file.py:function`. May be repeated."""
    search_first: bool = False
    """Plain RAG: search once for the question, show the results, and offer no tools."""
    search_first_prompt: str | None = None
    """The system prompt with `search_first`. Unset: `system_prompt`, reworded to say that the search has been run."""
    thinking: bool = False
    """Enable the chat template's reasoning mode, if it has one."""
    budget: Annotated[int, Field(ge=0, le=1000)] = 5
    """Maximum searches per episode."""
    page_tokens: Annotated[int, Field(ge=8)] = 512
    """Estimated tokens per output of `open_page` or one of `tools`."""
    query_chars: PositiveInt = 250
    """Maximum query length. Longer queries are rejected."""
    max_tokens: PositiveInt = 8192
    """Maximum generated tokens per episode, over all turns."""
    context_tokens: PositiveInt = 32768
    """Maximum tokens in the context, up to the model's limit. Old results are dropped to fit."""
    call_seconds: PositiveFloat = 30
    """Search timeout. A search that exceeds it counts as failed."""

    def apply_defaults(self, *saved_settings: "AgentSettings") -> "AgentSettings":
        """Fill unset fields from `saved_settings`, of which the first takes precedence.

        `tools` import code, so they are never inherited from a model or a data file."""
        saved_tools = next((settings.tools for settings in saved_settings if settings.tools), [])
        if saved_tools and "tools" not in self.model_fields_set:
            flags = " ".join(f"--agent.tools {shlex.quote(path)}" for path in saved_tools)
            raise InputError(
                "the model or its data was made with Python tools, which are imported only if you name them. "
                f"If you trust that code, set `agent.tools`: {flags}. To disable them: --agent.tools ''"
            )
        values: dict[str, Any] = {}
        for settings in (*reversed(saved_settings), self):
            if "result_tokens" in settings.model_fields_set:
                values.pop("call_tokens", None)  # an inherited budget would override it
            values |= settings.dump_explicit()
        return AgentSettings.parse(values)

    @property
    def prompt_template(self) -> str:
        if self.search_first:
            return self.search_first_prompt or self._derive_search_first_prompt()
        text = self.system_prompt if "{budget}" in self.system_prompt else f"{self.system_prompt} {BUDGET_SENTENCE}"
        return text.strip()

    def format_system_prompt(self, budget: int) -> str:
        prompt = self.prompt_template.replace("{budget}", str(budget))
        has_notice = self.no_search_notice and budget == 0 and not self.search_first
        return f"{prompt} {self.no_search_notice}" if has_notice else prompt

    def _derive_search_first_prompt(self) -> str:
        """Keeps every instruction on the response format, so that a RAG baseline is graded on equal terms."""
        text = self.system_prompt.replace(BUDGET_SENTENCE, "").replace("{budget}", "1").strip()
        if SEARCH_INSTRUCTION in text:
            return text.replace(SEARCH_INSTRUCTION, SEARCH_FIRST_INSTRUCTION)
        return f"{text} {SEARCH_FIRST_INSTRUCTION}".strip()


class SearchSettings(ResultSettings):
    results: Annotated[int, Field(ge=1, le=1000)] = AgentSettings().results
    """Number of results to show."""


class AgentCommandSettings(Settings):
    seed: int = 0
    """Seeds the data order and sampling."""
    agent: AgentSettings = AgentSettings()
