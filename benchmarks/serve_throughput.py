"""Tokens per second of `searchtune serve` with 1 and 32 concurrent clients, through the official openai client.

    python benchmarks/serve_throughput.py runs/quickstart [--prose] [flags of `serve`]

The directory is a finished quickstart. Half of the requests stream. Questions are unique, so only the system prompt
and searches shared between requests hit the cache. The quickstart's agent has far more input than output
tokens. With --prose, an untrained model searches once and writes up to 128 tokens.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from pathlib import Path
from statistics import mean, median

import httpx2
import openai

CLIENT_COUNT = 32
PROSE_FLAGS = ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--agent.search-first"]
PROSE_FLAGS += ["--agent.results", "2", "--agent.max-tokens", "128", "--agent.system-prompt", "Write at length."]


async def send_request(client, question, stream):
    """Return the number of completion tokens."""
    request = {"model": "any", "messages": [{"role": "user", "content": question}]}
    if stream:
        chunks = await client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        return [chunk async for chunk in chunks][-1].usage.completion_tokens
    return (await client.chat.completions.create(**request)).usage.completion_tokens


async def measure_throughput(client, questions, client_count):
    queue = enumerate(questions)
    token_counts, latencies, health_latencies = [], [], []

    async def run_client():
        for index, question in queue:
            start_time = time.perf_counter()
            token_counts.append(await send_request(client, question, stream=bool(index % 2)))
            latencies.append(time.perf_counter() - start_time)

    async def check_health():
        async with httpx2.AsyncClient() as http:
            while True:
                await asyncio.sleep(0.25)
                health_latencies.append((await http.get(str(client.base_url.join("/health")))).elapsed.total_seconds())

    health_task = asyncio.create_task(check_health())
    start_time = time.perf_counter()
    await asyncio.gather(*(run_client() for _ in range(client_count)))  # any error ends the benchmark
    rate = sum(token_counts) / (time.perf_counter() - start_time)
    health_task.cancel()
    print(
        f"{client_count:2} clients: {rate:5.1f} tokens/s in {len(token_counts)} replies "
        f"of {mean(token_counts):.0f} tokens, median latency {median(latencies):.2f} s, "
        f"slowest health check {max(health_latencies, default=0) * 1000:.0f} ms"
    )
    return rate


async def compare_concurrency(url, questions, sequential_count):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        await send_request(client, questions.pop(), stream=False)  # warm-up: packs the weights
        sequential_rate = await measure_throughput(client, questions[:sequential_count], 1)
        concurrent_rate = await measure_throughput(client, questions[sequential_count:], CLIENT_COUNT)
    print(f"{concurrent_rate / sequential_rate:.1f}x, with no errors")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--prose", action="store_true")
    options, flags = parser.parse_known_args()
    rows = map(json.loads, (options.run / "world" / "test.jsonl").read_text(encoding="utf-8").splitlines())
    questions = list(dict.fromkeys(row["question"] for row in rows))
    sequential_count, concurrent_count = 16, 2 * CLIENT_COUNT
    if options.prose:
        questions = [f"Write a long story about this: {question}" for question in questions]
        sequential_count, concurrent_count = 6, CLIENT_COUNT
    model = PROSE_FLAGS if options.prose else ["--model", options.run / "rl"]
    command = [sys.executable, "-m", "searchtune", "serve", *model, "--search", options.run / "index", "--port", "0"]
    with subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                print(line, end="")
                if line.startswith("Serving at"):
                    return asyncio.run(
                        compare_concurrency(
                            line.split()[-1], questions[: 1 + sequential_count + concurrent_count], sequential_count
                        )
                    )
        finally:
            server.terminate()
    sys.exit(1)


if __name__ == "__main__":
    main()
