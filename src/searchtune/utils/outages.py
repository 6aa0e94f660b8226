"""Classifies exceptions from user code as service outages or as errors caused by the policy's input.
An episode with an outage is excluded from rewards and metrics, so the policy must not be able to cause one."""

import re
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

from searchtune.utils.errors import InvalidQueryError, ServiceError

INVALID_REQUEST_STATUSES = frozenset({400, 413, 414, 422})
_OUTAGE_STATUSES = frozenset({401, 402, 403, 408, 429, *range(500, 600)})
# Client libraries share no base class: requests.ConnectionError, httpx.TransportError, openai.APITimeoutError...
_NETWORK_ERROR_NAME = re.compile(r"Connect|Disconnect|Timeout|Transport|Unavailable|URLError|SSL|gaierror")


def is_outage(error: BaseException) -> bool:
    """Whether `error` or one of its causes is a connection error, a timeout or a server-side error."""
    for cause in _iterate_causes(error):
        if status := _get_http_status(cause):
            return status in _OUTAGE_STATUSES
        if isinstance(cause, ServiceError):
            return not isinstance(cause, InvalidQueryError)
        if any(_NETWORK_ERROR_NAME.search(base.__name__) for base in type(cause).__mro__):
            return True
    return False


def is_invalid_query(error: BaseException) -> bool:
    """Whether the backend rejected the query. A ValueError subclass, such as JSONDecodeError, is a bad response."""
    if isinstance(error, ServiceError):
        return isinstance(error, InvalidQueryError)
    statuses = set(map(_get_http_status, _iterate_causes(error)))
    return bool(statuses & INVALID_REQUEST_STATUSES) or (type(error) is ValueError and not is_outage(error))


def describe_error(error: BaseException, source_file: str | None = None) -> str:
    """The type and the source line. The message of a user's exception is omitted, since it may quote a key.

    The line is the innermost one in `source_file`, or else the innermost one of the traceback."""
    if isinstance(error, ServiceError):
        return str(error)
    frames = extract_tb(error.__traceback__)
    frame = next((frame for frame in reversed(frames) if frame.filename == source_file), frames[-1])
    return f"{type(error).__name__} at {Path(frame.filename).name}, line {frame.lineno}"


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen_ids = set()
    while error and id(error) not in seen_ids:
        yield error
        seen_ids.add(id(error))
        error = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__ or error.__context__


def _get_http_status(error: BaseException) -> int | None:
    sources = (error, getattr(error, "response", None))
    values = (getattr(source, name, None) for source in sources for name in ("status_code", "status"))
    return next((value for value in values if isinstance(value, int) and 400 <= value < 600), None)
