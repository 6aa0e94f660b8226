"""The overhead of `eval` over an endpoint's latency: two-search questions against a server with a fixed delay.

    python benchmarks/eval_throughput.py

The server is another process on loopback, and search is a real index. The ideal time counts only its delays.
"""

import argparse
import asyncio
import json
import multiprocessing
import re
import socket
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import searchtune
from searchtune.utils.files import write_rows

TURN_COUNT = 3


def build_http_response(request: dict) -> bytes:
    question = request["messages"][1]["content"]
    message = {"role": "assistant", "content": "Answer: red"}
    if len(request["messages"]) < 2 * TURN_COUNT:
        call = {"name": "search_web", "arguments": json.dumps({"query": question})}
        message |= {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]}
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    body = json.dumps({"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}).encode()
    return b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)


def run_server(listener: socket.socket, delay: float) -> None:
    async def handle_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while await reader.readline():
            size = re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))[1]
            response = build_http_response(json.loads(await reader.readexactly(int(size))))
            await asyncio.sleep(delay)
            writer.write(response)

    async def serve_forever() -> None:
        await (await asyncio.start_server(handle_connection, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(serve_forever())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=64)
    parser.add_argument("--delay", type=float, default=0.2)
    options = parser.parse_args()
    listener = socket.create_server(("127.0.0.1", 0))
    multiprocessing.Process(target=run_server, args=(listener, options.delay), daemon=True).start()
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        numbers = range(options.questions)
        passages = ({"id": n, "title": f"Item {n}", "text": f"The colour of item {n} is red. " * 8} for n in numbers)
        write_rows(directory / "passages.jsonl", passages)
        write_rows(
            directory / "tasks.jsonl", ({"question": f"Colour of item {n}?", "answers": ["red"]} for n in numbers)
        )
        searchtune.index(directory / "passages.jsonl", directory / "index")
        start_time, cpu_seconds = time.perf_counter(), time.process_time()
        summary = searchtune.evaluate(
            "slow:model",
            directory / "tasks.jsonl",
            directory / "index",
            directory / "eval",
            runtime={"concurrency": options.concurrency},
            grading={"endpoints": {"slow": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/v1"}}},
        )
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - cpu_seconds
    [result] = summary["results"]
    assert (result["n"], result["accuracy"], result["calls"]) == (options.questions, 1, TURN_COUNT - 1)
    ideal_seconds = options.questions / options.concurrency * TURN_COUNT * options.delay
    ratio = seconds / ideal_seconds
    print(f"{seconds:.1f} s, {ratio:.2f} times the ideal {ideal_seconds:.1f} s; {cpu_seconds:.1f} s of CPU")


if __name__ == "__main__":
    main()
