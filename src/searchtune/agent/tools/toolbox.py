"""Builds an agent's tool list from its settings, for training, evaluation, serving and export."""

from searchtune.agent.tools.base import Tool
from searchtune.agent.tools.functions import FunctionTool
from searchtune.agent.tools.open_page import PageTool, build_page_schema
from searchtune.agent.tools.search import SearchTool, build_search_schema
from searchtune.search.base import Search
from searchtune.settings.agent import AgentSettings
from searchtune.types import ToolSchema
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint


class Toolbox:
    def __init__(self, settings: AgentSettings) -> None:
        """Imports `settings.tools`, so saved settings must first pass the tool check in `AgentSettings`."""
        self._settings = settings
        self._function_tools = [FunctionTool(path, settings.page_tokens) for path in settings.tools]
        self.schemas: list[ToolSchema] = [build_search_schema(settings)]
        if settings.open_page:
            self.schemas.append(build_page_schema(settings))
        self.schemas += [tool.schema for tool in self._function_tools]
        names = [schema["function"]["name"] for schema in self.schemas]
        if duplicate_names := [name for name in names if names.count(name) > 1]:
            raise InputError(f"`agent.tools`: two tools are named {duplicate_names[0]}")

    @property
    def version(self) -> str:
        """A fingerprint of the function tools' code and schemas; empty if there are none."""
        if not self._function_tools:
            return ""
        return compute_fingerprint([(tool.version, tool.schema) for tool in self._function_tools])

    def build_tools(self, search: Search) -> list[Tool]:
        page_tools = [PageTool(search, self._settings)] if self._settings.open_page else []
        return [SearchTool(search, self._settings), *page_tools, *self._function_tools]
