"""The MCP tool, through the SDK's client."""

import asyncio

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.support.chat_server import MARKUP, wait_until


async def call_tool(server, questions, mode="auto", **headers):
    async with (
        httpx2.AsyncClient(headers=headers) as http_client,
        Client(streamable_http_client(f"{server.url}/mcp", http_client=http_client), mode=mode) as client,
    ):
        [tool] = (await client.list_tools()).tools
        return [await client.call_tool(tool.name, {"question": question}) for question in questions]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_tool_returns_the_answer_and_its_sources_or_an_error(start_server, mode):
    server = start_server(key="secret")
    headers = {"authorization": "Bearer secret", "host": "agent.example"}
    result, failed_result, blank_result = asyncio.run(call_tool(server, ["capital", "broke", " "], mode, **headers))
    assert result.structured_content["answer"] == f"Looking.\n\nParis [1] {MARKUP}"
    assert [(source["link"], source["cited"]) for source in result.structured_content["sources"]] == [
        ("https://example.org/france", True),
        (None, False),
    ]
    assert (result.is_error, failed_result.is_error, blank_result.is_error) == (False, True, True)
    assert "the credit is spent" in failed_result.content[0].text
    assert server.http.post("/mcp", json={}).status_code == 401


def test_keyless_tool_checks_host_and_origin_and_cancels_abandoned_calls(start_server):
    server = start_server()
    for headers in ({"host": "other.example"}, {"origin": "https://other.example"}):
        assert server.http.post("/mcp", json={}, headers=headers).status_code == 403

    async def abandon_call():
        call_task = asyncio.create_task(call_tool(server, ["wait"]))
        await asyncio.to_thread(wait_until, lambda: server.search.blocked_count)
        call_task.cancel()

    asyncio.run(abandon_call())
    wait_until(lambda: not server.search.blocked_count)
