"""The chat page, in a browser."""

import pytest

from searchtune.commands.loaders.search import open_search
from searchtune.utils.conversation_log import open_conversation_log
from tests.support.browser import browser  # noqa: F401
from tests.support.chat_server import MARKUP, EchoSearchSampler, build_responder, wait_until
from tests.support.commands import read_jsonl


@pytest.fixture
def page(browser):  # noqa: F811
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []


def send_question(page, question):
    page.get_by_label("Question").fill(question)
    page.get_by_role("button", name="Send").click()


def test_page_streams_replies_links_sources_and_supports_stop_and_reset(start_server, page):
    server = start_server()
    page.goto(server.url)
    page.get_by_label("Question").fill("wait")
    page.get_by_role("button", name="Send").dblclick()
    assert page.locator(".call").text_content() == 'search_web "wait"'
    assert page.locator(".source, .note").count() == 0
    server.search.release.set()
    assert page.locator(".cited summary").text_content() == "[1] Franceexample.org"
    weights = page.locator("summary").evaluate_all("nodes => nodes.map((node) => getComputedStyle(node).fontWeight)")
    assert weights == ["600", "400"]
    assert (
        page.locator("a").evaluate_all("links => links.map((link) => link.href)") == ["https://example.org/france"] * 2
    )
    assert page.locator(".answer").text_content() == f"Looking.\n\nParis [1] {MARKUP}"
    assert page.locator(".excerpt").last.text_content() == MARKUP
    assert (page.locator("img, .feedback").count(), page.evaluate("window.ran")) == (0, None)

    server.search.release.clear()
    send_question(page, "wait")
    page.locator(".call").nth(1).wait_for()
    assert "Paris [1]" in server.sampler.chat.tokenizer.decode(server.sampler.requests[-1].prompt)
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: not server.search.blocked_count)
    assert page.get_by_label("Question").input_value() == "wait"
    page.get_by_role("button", name="New chat").click()
    assert page.locator(".turn").count() == 0


def test_page_explains_each_failure_and_keeps_the_question(start_server, page):
    server = start_server(key="secret")
    page.goto(server.url)

    def check_failure(expected_text):
        page.locator(".note", has_text=expected_text).wait_for()
        assert (page.get_by_label("Question").input_value(), page.locator(".turn").count()) == ("broke", 1)

    send_question(page, "broke")
    check_failure("needs its API key")
    for key, expected_text in (("wrong\u2026", "key is wrong"), ("secret", "the credit is spent")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        check_failure(expected_text)
    for proxy_response, expected_text in [
        ({"status": 502, "body": "<html>Bad Gateway</html>"}, "returned HTTP 502"),
        ({"content_type": "text/html", "body": "<html>Log in</html>"}, "requires a login"),
        ({"content_type": "text/event-stream", "body": ": keep-alive\n\n"}, "connection was lost"),
    ]:
        page.route("**/completions", lambda route, _, response=proxy_response: route.fulfill(**response), times=1)
        page.keyboard.press("Enter")
        check_failure(expected_text)
    server.stop()
    page.keyboard.press("Enter")
    check_failure("cannot be reached")


def test_page_opens_local_citations_and_logs_rated_regenerations(start_server, page, toy, chat, tmp_path):
    sampler = EchoSearchSampler(chat, [])
    with open_conversation_log(tmp_path / "chat.jsonl", "secret") as log:
        page.goto(start_server(build_responder(sampler, open_search(toy.index)), "secret", log).url)
        send_question(page, "colour")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.locator(".answer a").click()
        assert page.get_by_role("dialog").locator("p").text_content() == "colour\n\nred\n"
        page.keyboard.press("Escape")
        page.get_by_role("button", name="Not helpful").click()
        page.get_by_label("Comment").fill("Wrong city.")
        page.keyboard.press("Enter")
        page.get_by_text("Comment saved.").wait_for()
        page.get_by_role("button", name="Regenerate").click()
        page.get_by_role("button", name="Helpful", exact=True).nth(1).click()
        page.get_by_text("Rating saved.").wait_for()
    first, _, first_feedback, second, second_feedback = read_jsonl(tmp_path / "chat.jsonl")
    assert first["messages"] == second["messages"]
    assert [(row["id"], row["rating"], row["comment"]) for row in (first_feedback, second_feedback)] == [
        (first["id"], "down", "Wrong city."),
        (second["id"], "up", ""),
    ]
    assert [request.temperature for request in sampler.requests] == [0, 0, 0.7, 0.7]
