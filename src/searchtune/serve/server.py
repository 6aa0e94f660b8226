"""Shared server infrastructure: socket binding, access control, error responses and graceful shutdown."""

import socket
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.http import SERVER_KEY_VARIABLE, read_api_key
from searchtune.utils.logging import logger
from searchtune.utils.signals import handle_sigterm

GRACE_SECONDS = 10


class HttpError(Exception):
    """An error response in OpenAI's format."""

    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.status = status
        self.body: Row = {"error": {"message": message, "type": error_type, "param": None, "code": code}}

    def to_response(self) -> JSONResponse:
        # OpenAI's clients would otherwise retry the full episode after a permanent error.
        retry_headers = {"retry-after": "1"} if self.status == 429 else {"x-should-retry": "false"}
        return JSONResponse(self.body, self.status, retry_headers)


@dataclass(frozen=True)
class AccessControlMiddleware:
    """Authorizes requests and limits their bodies to `max_bytes`.

    If `key` is set, every path outside `public_paths` requires it. Otherwise `Host` must be loopback and `Origin`, if
    present, must match it: a browser lets any site send cross-origin requests to loopback, or use DNS rebinding.
    """

    app: ASGIApp
    key: str
    max_bytes: int
    public_paths: Collection[str] = ()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        request = Request(scope, receive)
        try:
            self._authorize_request(request)
            buffered_messages: list[Message] = [{"type": "http.request", "body": await self._read_body(request)}]
        except HttpError as error:
            return await error.to_response()(scope, receive, send)
        except ClientDisconnect:
            return None

        async def receive_buffered() -> Message:
            return buffered_messages.pop() if buffered_messages else await receive()

        return await self.app(scope, receive_buffered, send)

    def _authorize_request(self, request: Request) -> None:
        headers = request.headers
        host = headers.get("host", "")
        if self.key:
            is_authenticated = compare_digest(
                headers.get("authorization", "").encode("latin-1"), f"Bearer {self.key}".encode()
            )
            if not is_authenticated and request.scope["path"] not in self.public_paths:
                raise HttpError(401, "invalid_api_key", f"send the server's {SERVER_KEY_VARIABLE} as a bearer token")
        elif not _is_loopback_host(host) or headers.get("origin", f"http://{host}") != f"http://{host}":
            raise HttpError(
                403, "forbidden", f"a non-loopback Host or a cross-origin request requires {SERVER_KEY_VARIABLE}"
            )

    async def _read_body(self, request: Request) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self.max_bytes:
                raise HttpError(413, "request_too_large", f"the request body exceeds {self.max_bytes:,} bytes")
        return bytes(body)


def get_server_api_key() -> str:
    return read_api_key(SERVER_KEY_VARIABLE)


def create_listener(host: str, port: int) -> socket.socket:
    """Call this before loading a model, so that an invalid address fails fast."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not get_server_api_key() and not ip_address(address[0]).is_loopback:
            raise InputError(f"to listen on {host}, set a key in {SERVER_KEY_VARIABLE}")
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None


def create_server(app: ASGIApp) -> uvicorn.Server:
    """The access log is disabled, because a request path can contain user text."""
    config = uvicorn.Config(app, log_level="error", access_log=False, timeout_graceful_shutdown=GRACE_SECONDS)
    return uvicorn.Server(config)


def run_server(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGINT or SIGTERM. In-flight requests then have `GRACE_SECONDS` to finish."""
    host, port = listener.getsockname()[:2]
    with suppress(KeyboardInterrupt), handle_sigterm():  # uvicorn re-raises the signal after shutdown
        logger.info(f"Serving at http://{f'[{host}]' if ':' in host else host}:{port}")
        create_server(app).run([listener])


def _is_loopback_host(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False
