"""The settings base class: strict validation with readable error messages."""

import re
from difflib import get_close_matches
from os import PathLike, fspath
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from searchtune.utils.errors import InputError


def _convert_path_to_string(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _reject_url_credentials(location: str) -> str:
    if re.match(r"https?://.*[@?]", location):
        raise ValueError("a URL is saved with the settings, so it cannot contain a password or a query")
    return location


ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Proportion = Annotated[float, Field(ge=0, le=1)]
PathOrHubId = Annotated[str, BeforeValidator(_convert_path_to_string), AfterValidator(_reject_url_credentials)]
"""A path, a hub id or a URL."""


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def parse(cls, values: dict[str, Any], source: str = "settings") -> Self:
        """Validate `values`. Raises `InputError` with the first error, prefixed by `source`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(f"{source}: {cls.format_validation_error(error)}") from None

    @classmethod
    def format_validation_error(cls, error: ValidationError) -> str:
        """Describe the first unknown key, or else the first error."""
        details = error.errors()
        detail = next((detail for detail in details if detail["type"] == "extra_forbidden"), details[0])
        key = ".".join(map(str, detail["loc"]))
        if detail["type"] != "extra_forbidden":
            cause = detail["msg"].removeprefix("Value error, ")
            return f"`{key}`: {cause}" if key else cause
        valid_keys = cls.get_dotted_keys()
        same_name_keys = [valid_key for valid_key in valid_keys if valid_key.split(".")[-1] == detail["loc"][-1]]
        matches = get_close_matches(key, same_name_keys or valid_keys, n=1, cutoff=0)
        suggestion = f"; the nearest is `{matches[0]}`" if matches else ""
        return f"unknown setting `{key}`{suggestion}"

    @classmethod
    def get_dotted_keys(cls) -> list[str]:
        keys = list(cls.model_fields)
        for name, field in cls.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                keys += [f"{name}.{key}" for key in field.annotation.get_dotted_keys()]
        return keys

    def dump_explicit(self) -> dict[str, Any]:
        """Only the values that were set explicitly."""
        return self.model_dump(mode="json", exclude_unset=True)

    def dump_all(self) -> dict[str, Any]:
        """All values, including defaults, except None, which TOML cannot represent."""
        return self.model_dump(mode="json", exclude_none=True)
