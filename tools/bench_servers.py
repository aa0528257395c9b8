"""What the benchmarks of whole servers share: starting one, asking it, and reporting a spread."""

from __future__ import annotations

import contextlib
import json
import socket
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

DEWAR = Path(__file__).resolve().parents[1] / "target/release/dewar"


def ask(url: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with urllib.request.urlopen(urllib.request.Request(url, data, {"Content-Type": "application/json"})) as reply:
        return json.load(reply)


@contextlib.contextmanager
def served(command: list[object], ready: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [str(word) for word in [*command, "--port", port]]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while True:
                if process.poll() is not None:
                    raise SystemExit(f"this failed: {' '.join(words)}")
                with contextlib.suppress(OSError):
                    ask(f"http://127.0.0.1:{port}{ready}")
                    break
                time.sleep(0.005)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
