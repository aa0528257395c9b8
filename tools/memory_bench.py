"""Benchmarks of weights that lie on the disk, against llama-server. Each engine runs in turn, round by round.

memory_bench.py streaming GGUF --peer DIR
    Prompts and replies on real text, in a memory cgroup of half the file's size. It needs root, on Linux.
memory_bench.py start GGUF --peer DIR
    The time from starting a server to its first token, with the page cache warm.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from bench_servers import DEWAR, ask, served, spread

PROMPT_CHARACTERS, REPLY_TOKENS, CONTEXT = 4000, 32, 4096
TOPICS = ["exceptions", "objects", "naming", "compound", "calls", "import", "function", "class", "execmodel"]


@contextlib.contextmanager
def cgroup(limit: int) -> Iterator[list[object]]:
    """The words that run a command in a new cgroup, whose limit counts the page cache."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    is_first_version = "memory" in groups
    parent = Path("/sys/fs/cgroup/memory" + groups["memory"] if is_first_version else "/sys/fs/cgroup")
    group = parent / f"dewar-bench-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if is_first_version else "memory.max")).write_text(str(limit))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', group / "cgroup.procs"]
    finally:
        group.rmdir()


def uncache(paths: list[Path]) -> None:
    """Pages that another cgroup had read would be free to this one."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def reply(url: str, text: str, tokens: int) -> Any:
    messages = [{"role": "user", "content": text}]
    body = {"messages": messages, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return ask(f"{url}/v1/chat/completions", body)["timings"]


def speeds(url: str, text: str) -> list[float]:
    timings = reply(url, text, REPLY_TOKENS)
    return [1e3 * timings[f"{phase}_n"] / timings[f"{phase}_ms"] for phase in ["prompt", "predicted"]]


def streaming(args: argparse.Namespace, own: list[object], peer: list[object], home: Path) -> None:
    limit, rounds, counts = args.model.stat().st_size // 2, [], []
    for index in range(args.rounds):
        warm_up, text = (topics[TOPICS[(2 * index + at) % len(TOPICS)]] for at in [0, 1])
        warm_up, text = f"Explain this:\n{warm_up[:400]}", f"Explain this in detail:\n{text[:PROMPT_CHARACTERS]}"
        uncache([args.model, *home.glob("packed/*.weights")])
        with cgroup(limit) as inside, served([*inside, *own, "--draft", "off"], "/ready") as url:
            reply(url, warm_up, 16)
            ours = speeds(url, text)
            before = ask(f"{url}/status")["streaming"]
            reply(url, text, REPLY_TOKENS)
            counts.append({key: value - before[key] for key, value in ask(f"{url}/status")["streaming"].items()})
        uncache([args.model])
        with cgroup(limit) as inside, served([*inside, *peer, "-b", 2048, "-ub", args.peer_batch], "/health") as url:
            reply(url, warm_up, 16)
            rounds.append((ours, speeds(url, text)))
    with cgroup(limit) as inside:
        doctor = [str(word) for word in [*inside, DEWAR, "doctor", "--json", "--model", args.model]]
        report = json.loads(subprocess.run(doctor, check=True, capture_output=True).stdout)
    cpu, disk = report["machine"]["cpu"], report["model"]["disk_bandwidth"] / 1e9
    print(f"{cpu}, in {limit >> 20} MiB. The disk reads {disk:.2f} GB/s.")
    for phase, name in enumerate(["Prompts", "Replies"]):
        ours, theirs = ([speeds[engine][phase] for speeds in rounds] for engine in [0, 1])
        ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
        print(f"{name}: {spread(ours, 1)} tok/s, and llama-server {spread(theirs, 1)}: {spread(ratios)}x")
    hits = spread([count["hits"] / count["uses"] for count in counts])
    megabytes = spread([count["bytes_read"] / REPLY_TOKENS / 1e6 for count in counts], 0)
    print(f"A reply finds {hits} of its experts in memory or on their way, and reads {megabytes} MB a token.")


def start(args: argparse.Namespace, own: list[object], peer: list[object], _: Path) -> None:
    def first_token(command: list[object], ready: str) -> float:
        began = time.perf_counter()
        with served(command, ready) as url:
            ask(f"{url}/v1/completions", {"prompt": "The capital of France is", "max_tokens": 1})
            return time.perf_counter() - began

    first, *rounds = [(first_token(own, "/ready"), first_token(peer, "/health")) for _ in range(args.rounds + 1)]
    ours, theirs = ([times[engine] for times in rounds] for engine in [0, 1])
    print(f"The first start takes {first[0]:.2f} s, a later one {spread(ours)} s, and llama-server {spread(theirs)} s.")
    print(f"That is {spread([mine / other for mine, other in rounds])} of its time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["streaming", "start"])
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="the folder of llama.cpp's programs")
    parser.add_argument("--peer-batch", type=int, default=2048, help="its -ub when streaming")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    shared = ["--model", args.model, "--threads", args.threads, "--ctx-size", CONTEXT]
    own, peer = [DEWAR, "serve", "--device", "cpu", *shared], [args.peer / "llama-server", "-np", 1, *shared]
    # Beside the model, so that both engines read the same disk.
    with tempfile.TemporaryDirectory(dir=args.model.parent) as home:
        os.environ["DEWAR_HOME"] = home
        {"streaming": streaming, "start": start}[args.benchmark](args, own, peer, Path(home))


if __name__ == "__main__":
    main()
