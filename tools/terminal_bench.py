"""The time to the first token of `dewar run` on a running server, beside a bare HTTP request's, in turn."""

from __future__ import annotations

import argparse
import json
import subprocess
import time
import urllib.request

from bench_servers import DEWAR, served, spread

PROMPT = "What is a vacuum flask?"


def over_http(url: str) -> float:
    messages = [{"role": "user", "content": PROMPT}]
    body = {"messages": messages, "stream": True, "max_tokens": 2, "temperature": 0, "thinking": False}
    began = time.perf_counter()
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        chunks = (json.loads(line[6:]) for line in reply if line.startswith(b"data: {"))
        times = [time.perf_counter() for chunk in chunks if chunk["choices"][0]["delta"].get("content")]
    return times[0] - began


def through_run(url: str, model: str) -> float:
    flags = ["--port", url.rsplit(":", 1)[1], "--max-tokens", "2", "--temperature", "0", "--thinking", "off"]
    began = time.perf_counter()
    command = [str(DEWAR), "run", "--model", model, *flags, PROMPT]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    with served([DEWAR, "serve", "--model", args.model], "/ready") as url:
        # Both then find the prompt in the cache.
        over_http(url)
        rounds = [(1e3 * over_http(url), 1e3 * through_run(url, args.model)) for _ in range(args.rounds)]
    print(f"HTTP        {spread([bare for bare, _ in rounds], 0)} ms")
    print(f"dewar run   {spread([run for _, run in rounds], 0)} ms")
    print(f"Difference  {spread([run - bare for bare, run in rounds], 0)} ms")


if __name__ == "__main__":
    main()
