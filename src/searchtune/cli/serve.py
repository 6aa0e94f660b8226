"""The `serve` command."""

from typing import Annotated

import searchtune
from searchtune.cli.app import FLATTEN, AgentModelOption, SearchOption, app
from searchtune.settings.inference import ServeSettings


@app.command(name="serve", sort_key=7.5)
def serve_agent(
    *, model: AgentModelOption, search: SearchOption, settings: Annotated[ServeSettings, FLATTEN] = ServeSettings()
) -> None:
    """Serve an agent through an OpenAI-compatible chat API, with a chat page and an MCP tool."""
    searchtune.serve_agent(model, search, **settings.dump_explicit())
