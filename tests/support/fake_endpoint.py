"""A scripted OpenAI-compatible server on loopback.

    with FakeEndpoint(lambda body: {"reason": "So.", "grade": "correct"}) as server:
        searchtune.grade(..., **server.get_grading_settings())

`script` receives each request's JSON body. It returns the reply's text or JSON object, or a `RawResponse`.
"""

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"prompt_tokens": 100, "completion_tokens": 10}


@dataclass
class RawResponse:
    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)


HANG = RawResponse("no reply until the server closes")
DROP = RawResponse("the connection closes")


def make_completion(content, finish="stop", usage=USAGE, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content} | message, "finish_reason": finish}
    return RawResponse({"choices": [choice], "usage": usage})


def make_error(status, code=None, message="No.", param=None, **headers):
    body = {"error": {"message": message, "type": code, "param": param, "code": code}}
    return RawResponse(body, status, {name.replace("_", "-"): value for name, value in headers.items()})


def reply_in_sequence(*replies):
    """Return a script that returns `replies` in order, and then repeats the last."""
    remaining_replies = list(replies)
    return lambda body: remaining_replies.pop(0) if len(remaining_replies) > 1 else remaining_replies[0]


def get_judge_input(body):
    """Return the data that a judge request asks to grade."""
    return json.loads(body["messages"][-1]["content"])


def judge_by_substring(body):
    """A response is correct if it contains a gold answer, and meets a rubric if it contains the rubric's last word."""
    data = get_judge_input(body)
    if "sentences" in data:
        return {"checks": [_check_sentence(sentence, data["passages"]) for sentence in data["sentences"]]}
    if "rubric" in data:
        return {"reason": "Looked for the word.", "met": data["rubric"].split()[-1] in data["response"]}
    is_correct = any(gold in data["response"] for gold in data["gold_answers"])
    return {"reason": "Looked for the answer.", "grade": "correct" if is_correct else "incorrect"}


def _check_sentence(sentence, passages):
    """A sentence is supported by the passages that contain its last word."""
    last_word = ["", *re.findall(r"[^\W\d]+", sentence["text"])][-1]
    ranks = [rank for passage in passages if last_word in passage["text"] for rank in passage["ranks"]]
    verdict = "supported" if ranks else "unsupported"
    return {"number": sentence["number"], "reason": "Looked for the word.", "verdict": verdict, "ranks": ranks}


class FakeEndpoint(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, script=judge_by_substring):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.headers = [], []
        self.active = self.max_active_requests = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def get_service_settings(self, **endpoint):
        """Settings in which `fake:NAME` is a model on this server."""
        return {"endpoints": {"fake": {"url": self.url, "attempts": 1, "retry_seconds": 0} | endpoint}}

    def get_grading_settings(self, **endpoint):
        return {"judge": "fake:judge"} | self.get_service_settings(**endpoint)

    def handle_post(self, path, headers, body):
        return self.script(body) if path == "/v1/chat/completions" else make_error(404)

    def list_models(self, headers):
        return make_error(404)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(body)
            server.headers.append(self.headers)
            server.active += 1
            server.max_active_requests = max(server.max_active_requests, server.active)
        reply = server.handle_post(self.path, self.headers, body)
        if reply is HANG:
            server.closing.wait()
        with server.lock:
            server.active -= 1
        if reply is HANG or reply is DROP:
            return
        if not isinstance(reply, RawResponse):
            reply = make_completion(reply if isinstance(reply, str) else json.dumps(reply))
        self._send_reply(reply)

    def do_GET(self):
        self._send_reply(self.server.list_models(self.headers))

    def _send_reply(self, reply):
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        headers = {"Content-Type": "application/json", "Content-Length": len(data)} | reply.headers
        with suppress(ConnectionError):  # the client may have disconnected
            self.send_response(reply.status)
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    def log_message(self, *arguments):
        pass
