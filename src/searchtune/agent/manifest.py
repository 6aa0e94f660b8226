"""agent.json: the prompt, tool schemas and limits that another program needs to run a model as it was trained."""

from searchtune.agent.loop import LAST_TURN_NOTICE, OVER_BUDGET, SEARCH_FAILED, SEARCH_FIRST_TEMPLATE
from searchtune.agent.tools.search import NO_RESULTS, get_pointer_template
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.settings.agent import AgentSettings
from searchtune.types import Row

AGENT_MANIFEST_FILE = "agent.json"
FORMAT_VERSION = 1
_LIMIT_KEYS = (
    "budget",
    "results",
    "call_tokens",
    "result_tokens",
    "page_tokens",
    "query_chars",
    "max_tokens",
    "context_tokens",
)


def build_agent_manifest(settings: AgentSettings) -> Row:
    return {
        "format_version": FORMAT_VERSION,
        "system_prompt": settings.prompt_template,
        "no_search_notice": settings.no_search_notice,
        "tools": Toolbox(settings).schemas,
        "result_template": settings.result_template,
        "repeated_result": get_pointer_template(settings) if settings.call_tokens else None,
        "partial_match_notice": settings.partial_match_notice,
        "no_results": NO_RESULTS,
        "search_failed": SEARCH_FAILED,
        "over_budget": f"Error: {OVER_BUDGET}.",
        "last_turn_notice": LAST_TURN_NOTICE,
        "search_first": SEARCH_FIRST_TEMPLATE if settings.search_first else None,
        **{name: getattr(settings, name) for name in ("thinking", *_LIMIT_KEYS)},
    }
