"""Exception types. The CLI prints `InputError` and `RunError` without a traceback."""


class InputError(ValueError):
    """A file or setting is invalid. The message names it and gives the reason."""


class RunError(RuntimeError):
    """The input is valid, but the job cannot continue."""


class ServiceError(Exception):
    """One request to a service failed. The job continues without its result."""


class TransientError(ServiceError):
    """The request can be retried. `retry_after_seconds` is the delay that the service asked for, if any."""

    def __init__(self, message: str, retry_after_seconds: float | None = None) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class RateLimitError(TransientError):
    """The service's rate limit was exceeded."""


class RequestTimeoutError(ServiceError, TimeoutError):
    """The request's total timeout expired."""


class InvalidQueryError(ServiceError):
    """A healthy search service rejected the query."""
