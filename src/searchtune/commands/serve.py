"""The `serve` command: an OpenAI-compatible chat server for an agent."""

from contextlib import nullcontext
from typing import Any

from searchtune.commands.ask import open_responder
from searchtune.search.base import Search
from searchtune.settings.inference import ServeSettings
from searchtune.utils.conversation_log import open_conversation_log
from searchtune.utils.files import PathLike
from searchtune.utils.plugins import check_installed


def serve_agent(model: PathLike, search: PathLike | Search, **settings: Any) -> None:
    """Serve an agent through OpenAI's chat API and MCP until interrupted. `settings` are those of `ServeSettings`."""
    serve_settings = ServeSettings.parse(settings)
    for package in ("fastapi", "uvicorn", "mcp"):
        check_installed(package, "serve")
    from searchtune.serve import server
    from searchtune.serve.chat import create_chat_app

    key, log_path = server.get_server_api_key(), serve_settings.conversation_log
    with (
        server.create_listener(serve_settings.host, serve_settings.port) as server_socket,
        open_conversation_log(log_path, key) if log_path else nullcontext() as log,
        open_responder(model, search, serve_settings) as responder,
    ):
        server.run_server(create_chat_app(responder, serve_settings, key, log), server_socket)
