"""The conversation log and the feedback route."""

import resource
import stat

import pytest

import searchtune
from searchtune.utils import conversation_log
from searchtune.utils.conversation_log import open_conversation_log
from tests.support.chat_server import build_messages, create_completion, get_text_deltas
from tests.support.commands import read_jsonl, write_rows

FEEDBACK_ROUTE = "/v1/feedback"


def test_log_stores_conversations_and_feedback_without_the_key(start_server, tmp_path):
    path = tmp_path / "logs" / "chat.jsonl"
    with open_conversation_log(path, "secret") as log:
        server = start_server(key="secret", log=log)
        reply = create_completion(server.client, "Is secret my key?")
        feedback = {"id": reply.id, "rating": "down", "comment": "secret"}
        assert server.http.post(FEEDBACK_ROUTE, json=feedback).status_code == 401
        server.http.headers["authorization"] = "Bearer secret"
        for fields, status in [({}, 204), ({"id": "x"}, 404), ({"rating": 5}, 400), ({"comment": "x" * 2001}, 400)]:
            assert server.http.post(FEEDBACK_ROUTE, json=feedback | fields).status_code == status
    conversation_row, feedback_row = read_jsonl(path)
    assert conversation_row.pop("created") <= feedback_row.pop("created")
    assert conversation_row.pop("sources")[0] == {
        "rank": 1,
        "id": "a",
        "title": "France",
        "url": "https://example.org/france",
        "text": "Paris is the capital.",
    }
    common_fields = {"format_version": 1, "id": reply.id}
    assert conversation_row == common_fields | {
        "type": "conversation",
        "messages": build_messages("Is [key] my key?"),
        "response": reply.choices[0].message.content,
    }
    assert feedback_row == common_fields | {"type": "feedback", "rating": "down", "comment": "[key]"}
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "--conversation-log" in start_server().http.post(FEEDBACK_ROUTE, json=feedback).text


def test_failed_write_does_not_fail_the_reply(start_server, tmp_path, caplog, monkeypatch):
    path = tmp_path / "chat.jsonl"
    file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with open_conversation_log(path, "") as log:
        server = start_server(log=log)
        feedback = {"id": create_completion(server.client, "first").id, "rating": "up"}
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 10, file_size_limits[1]))
        try:
            assert get_text_deltas(create_completion(server.client, "second", stream=True))
            assert server.http.post(FEEDBACK_ROUTE, json=feedback).status_code == 507
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, file_size_limits)
        create_completion(server.client, "third")
        monkeypatch.setattr(conversation_log, "MAX_LOG_BYTES", path.stat().st_size)
        create_completion(server.client, "fourth")
        rotated_path = path.rename(tmp_path / "rotated.jsonl")
        create_completion(server.client, "fifth")
    rows = read_jsonl(rotated_path) + read_jsonl(path)
    assert [row["messages"][0]["content"] for row in rows] == ["first", "third", "fifth"]
    assert (caplog.text.count("not being written"), stat.S_IMODE(path.stat().st_mode)) == (2, 0o600)


def test_reopened_log_keeps_its_ids_and_drops_a_partial_row(tmp_path):
    path = tmp_path / "chat.jsonl"
    with open_conversation_log(path, "") as log:
        log.append_conversation("first", build_messages("\ud800"), "", [])
    path.write_bytes(path.read_bytes() + b'{"format_')
    with open_conversation_log(path, "") as log:
        assert log.conversation_ids == {"first"}
        log.append_feedback("first", "up", "")
    assert [row["type"] for row in read_jsonl(path)] == ["conversation", "feedback"]


def test_serve_refuses_to_log_to_another_file(tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "?"}])
    for path, cause in ((tasks, "not a conversation log"), (tmp_path, "regular file")):
        with pytest.raises(searchtune.InputError, match=cause):
            searchtune.serve_agent("model", "search", port=0, conversation_log=path)
    assert read_jsonl(tasks) == [{"question": "?"}]
