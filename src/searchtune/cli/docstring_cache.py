"""Caches docstring parsing for `COMMAND --help`."""

from functools import cache
from typing import Any

import docstring_parser
from docstring_parser import Docstring, parse_from_object
from pydantic import BaseModel


def install_docstring_cache() -> None:
    """cyclopts parses the source of every base class again for each settings class, and has no option to skip it."""
    docstring_parser.parse_from_object = _parse_docstring


@cache
def _parse_docstring(documented: Any) -> Docstring:
    return Docstring() if documented is BaseModel else parse_from_object(documented)
