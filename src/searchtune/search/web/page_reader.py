"""Fetches the web page of a search result. URLs are untrusted, so only public IP addresses are contacted."""

import asyncio
import ipaddress
import socket
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from searchtune.search.ingest.readers.html import extract_page_text
from searchtune.search.web.blocklist import BlockList
from searchtune.utils.errors import ServiceError
from searchtune.utils.http import read_body

if TYPE_CHECKING:
    import httpx2

MAX_PAGE_BYTES = 2 * 2**20
MAX_PAGE_CHARS = 200_000
MAX_REDIRECTS = 5
CONNECT_TIMEOUT_SECONDS = 5
_HEADERS = {"User-Agent": "searchtune", "Accept": "text/html, text/*;q=0.8", "Accept-Encoding": "gzip"}
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")  # excludes the forms that embed an IPv4 address, except 6to4


@dataclass(frozen=True)
class WebPage:
    text: str
    """Empty if the page is missing, forbidden or not text."""
    route: list[str]
    """The requested URLs, including redirects."""


def is_public_address(address: str) -> bool:
    ip = ipaddress.ip_address(address)
    return (
        ip.is_global
        and not ip.is_multicast
        and (isinstance(ip, ipaddress.IPv4Address) or (ip in _GLOBAL_UNICAST and not ip.sixtofour))
    )


async def resolve_host(host: str) -> list[str]:
    address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(address_info[4][0]) for address_info in address_infos))


class PageReader:
    def __init__(self, block_list: BlockList) -> None:
        self._block_list = block_list

    async def fetch_page(self, page_url: str) -> WebPage:
        """Raises `ServiceError` for a transient error."""
        import httpx2

        route: list[str] = []
        try:
            url = httpx2.URL(page_url)
            while len(route) <= MAX_REDIRECTS:
                route.append(str(url))
                if not (response := await self._send_request(url)):
                    break
                async with aclosing(response):
                    if response.status_code in (408, 429) or response.is_server_error:
                        raise ServiceError(f"the page returned HTTP {response.status_code}")
                    if not response.has_redirect_location:
                        return WebPage(await _read_response_text(response) if response.is_success else "", route)
                    url = url.join(response.headers["location"])
        except (httpx2.InvalidURL, ValueError):
            pass
        except (httpx2.RequestError, OSError) as error:
            raise ServiceError(f"the page cannot be reached ({type(error).__name__})") from None
        return WebPage("", route)

    async def _send_request(self, url: "httpx2.URL") -> "httpx2.Response | None":
        """Return None if `url` is not allowed."""
        import httpx2

        host = url.raw_host.decode()
        if url.scheme not in ("http", "https") or not host or url.userinfo or (url.port or 0) > 65535:
            return None
        if str(url) in self._block_list:
            return None
        addresses = await resolve_host(host)
        if not all(map(is_public_address, addresses)):
            return None

        async def send_to_address(address: str) -> httpx2.Response:
            """Connects to the validated IP address, because a second DNS lookup could return a different one."""
            request = httpx2.Request(
                "GET",
                url.copy_with(host=address),
                headers=_HEADERS | {"Host": url.netloc.decode()},
                extensions={"sni_hostname": host, "timeout": {"connect": CONNECT_TIMEOUT_SECONDS}},
            )
            return await self._transport.handle_async_request(request)

        for address in addresses[:-1]:
            with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return await send_to_address(address)
        return await send_to_address(addresses[-1])

    @cached_property
    def _transport(self) -> "httpx2.AsyncBaseTransport":
        """A bare transport uses no cookies, proxy or credentials.

        Keep-alive is off: connections are pooled by IP address, but a certificate is verified for one host name."""
        import httpx2

        return httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0))


async def _read_response_text(response: "httpx2.Response") -> str:
    media_type = response.headers.get("content-type", "text/html").partition(";")[0].strip().lower()
    if not (media_type.startswith("text/") or media_type.endswith(("json", "xml"))):
        return ""
    body = await read_body(response, MAX_PAGE_BYTES)
    try:
        text = body.decode(response.charset_encoding or "utf-8", errors="replace")
    except LookupError:
        text = body.decode(errors="replace")
    if "html" in media_type:  # without a charset header, pass bytes, because HTML can declare its encoding
        text = await asyncio.to_thread(extract_page_text, text if response.charset_encoding else body)
    return text[:MAX_PAGE_CHARS].encode(errors="replace").decode().strip()
