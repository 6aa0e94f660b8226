"""Exposes a user's typed Python function as a tool."""

import asyncio
import inspect
import re
from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from searchtune.agent.tools.base import InvalidCallError, RetrievedSource, ToolOutput, build_tool_schema
from searchtune.agent.tools.open_page import compute_part_offsets
from searchtune.settings.agent import TOOL_NAME_PATTERN
from searchtune.types import Task
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import await_if_needed, load_plugin

_MAX_CHARS_PER_TOKEN = 40  # an upper bound, so that only a prefix of a large output is tokenized
_FIELD_PREFIX = "argument_"


class FunctionTool:
    def __init__(self, path: str, max_output_tokens: int) -> None:
        """Imports `path`, so it must come from the user, never from a saved file."""
        plugin = load_plugin(path)
        self.version = plugin.version
        self._function = plugin.value
        self._max_output_tokens = max_output_tokens
        name = plugin.name.rpartition(".")[2]
        if not callable(self._function) or not re.fullmatch(TOOL_NAME_PATTERN, name):
            raise InputError(f"{path}: a tool must be a function with a name of at most 64 ASCII letters and digits")
        if not (description := inspect.getdoc(self._function)):
            raise InputError(f"{path}: needs a docstring, which is the tool description that the model sees")
        try:
            fields = self._build_argument_fields(path)
            self._arguments_model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
            json_schema = self._arguments_model.model_json_schema(schema_generator=_CompactSchemaGenerator)
        except (PydanticUserError, NameError) as error:
            raise InputError(f"{path}: its parameter types have no JSON schema: {str(error).splitlines()[0]}") from None
        for property_schema in json_schema["properties"].values():
            if "$ref" in property_schema:
                definition = json_schema["$defs"][property_schema["$ref"].rpartition("/")[2]]
                property_schema["type"] = definition.get("type", "string")
        parameters = {key: json_schema[key] for key in ("properties", "required", "$defs") if key in json_schema}
        self.schema = build_tool_schema(name, description, parameters)

    async def call(self, arguments: dict[str, Any], task: Task, sources: Sequence[RetrievedSource] = ()) -> ToolOutput:
        try:
            validated = self._arguments_model.model_validate(arguments)
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InvalidCallError(f"{'.'.join(map(str, first_error['loc']))[:80]}: {first_error['msg']}") from None
        values = {name.removeprefix(_FIELD_PREFIX): value for name, value in validated}
        if inspect.iscoroutinefunction(self._function):
            result = await self._function(**values)
        else:  # in a thread, so that it blocks neither the inference engine nor the turn's other calls
            result = await await_if_needed(await asyncio.to_thread(self._function, **values))
        text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
        return ToolOutput(self._truncate_output(text))

    def _build_argument_fields(self, path: str) -> dict[str, Any]:
        """Fields are prefixed and aliased, because a parameter name may collide with a `BaseModel` attribute."""
        fields = {}
        for parameter in inspect.signature(self._function, eval_str=True).parameters.values():
            accepts_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.annotation is parameter.empty or not accepts_keyword:
                raise InputError(f"{path}: `{parameter.name}` must be a named parameter with a type annotation")
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[_FIELD_PREFIX + parameter.name] = (parameter.annotation, Field(default, alias=parameter.name))
        return fields

    def _truncate_output(self, text: str) -> str:
        prefix = text[: self._max_output_tokens * _MAX_CHARS_PER_TOKEN].encode(errors="replace").decode()
        offsets = compute_part_offsets(prefix, self._max_output_tokens)
        end = offsets[1] if len(offsets) > 1 else len(prefix)
        return prefix[:end].rstrip() + (" …" if end < len(text) else "")


class _CompactSchemaGenerator(GenerateJsonSchema):
    """Omits titles, which cost tokens in every prompt, and null unions, because chat templates read only `type`."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def nullable_schema(self, schema: Any) -> Any:
        return self.generate_inner(schema["schema"])
