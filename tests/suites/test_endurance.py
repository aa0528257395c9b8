"""A server under bursts, slow and vanishing clients, pauses and oversized requests, with its memory capped."""

import collections
import contextlib
import http.client
import json
import os
import random
import re
import resource
import signal
import socket
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import zstandard
from conftest import ROOT, run, serve, until
from prometheus_client.openmetrics.parser import text_string_to_metric_families

pytestmark = pytest.mark.slow

MIB = 1 << 20
MODEL = ROOT / "tests/fixtures/qwen3_5"
CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}
LONG = {"prompt": [5, 6], "max_tokens": 3000, "ignore_eos": True, "logprobs": 20}


@pytest.fixture(scope="module", autouse=True)
def many_files():
    # Importing mlx-lm, as other suites do, lowers the hard limit to 4,096.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(8192, most), most))


@contextlib.contextmanager
def capped(*flags, model=MODEL):
    with serve(model, "--cache-disk", "off", *flags) as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (1536 * MIB, 1536 * MIB))
        server.address = ("127.0.0.1", int(server.url.rsplit(":", 1)[1]))
        yield server
        assert server.post(CHAT, **HELLO)["choices"]


def head(route, length):
    return f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n".encode()


def raw(route, body):
    return head(route, len(json.dumps(body))) + json.dumps(body).encode()


def send(server, route, body, headers=None):
    """The status and the text."""
    with contextlib.closing(http.client.HTTPConnection(*server.address)) as connection:
        connection.request("POST", route, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def status(server):
    with urllib.request.urlopen(f"{server.url}/status") as response:
        return json.load(response)


def opened(stack, server, data):
    connection = stack.enter_context(socket.create_connection(server.address))
    connection.sendall(data)
    return connection


@pytest.mark.parametrize("count", [1000, 3000])
def test_a_burst_gets_only_200s_and_503s(count):
    def outcome(connection):
        with connection, connection.makefile("rb") as stream:
            text = stream.read()
        return int(text.split()[1]), b"retry-after: 1" in text

    request = raw(CHAT, HELLO | {"max_tokens": 30, "ignore_eos": True})
    with capped() as server, contextlib.ExitStack() as stack:
        # Each sends as soon as it connects, since a full server lets a silent connection go.
        connections = [opened(stack, server, request) for _ in range(count)]
        outcomes = collections.Counter(map(outcome, connections))
    print(outcomes)
    assert set(outcomes) == {(200, False), (503, True)}


def test_slow_and_stalled_clients_keep_nobody_out_and_are_let_go():
    with capped("--queue-size", 8) as server, contextlib.ExitStack() as stack:
        for _ in range(8):
            opened(stack, server, raw("/v1/completions", LONG | {"stream": True, "n": 2}))
        until(lambda: status(server)["totals"]["generated_tokens"] == 8 * 2 * 3000)
        uploads = [opened(stack, server, head(CHAT, 128 * MIB) + b"{") for _ in range(300)]
        for _ in range(1100):
            opened(stack, server, b"POST /v1/ch")
        time.sleep(2.5)
        assert send(server, CHAT, HELLO)[0] == 200

        last = opened(stack, server, b"GET /hea")
        assert uploads[0].recv(100).startswith(b"HTTP/1.1 408") and last.recv(100) == b""
        until(lambda: status(server)["queue"]["connections"] == 1)


def test_a_client_that_reads_slowly_gets_all_of_a_long_stream():
    with capped() as server, contextlib.ExitStack() as stack:
        connection, began, received = (
            opened(stack, server, raw("/v1/completions", LONG | {"stream": True, "n": 4})),
            time.monotonic(),
            0,
        )
        while time.monotonic() - began < 75:
            received += len(connection.recv(800))
            time.sleep(0.1)
        rest = connection.makefile("rb").read()
        assert received < 700_000 < 5 * MIB < len(rest) and b"[DONE]" in rest[-100:]


def test_a_full_disk_is_warned_of(tmp_path, monkeypatch):
    monkeypatch.setenv("DEWAR_HOME", str(tmp_path))
    run("mount", "-t", "tmpfs", "-o", "size=16k", "tmpfs", tmp_path)
    try:
        with serve(MODEL) as server:
            server.post("/v1/completions", prompt=[5] * 600, max_tokens=1)
            server.process.terminate()
            assert "the disk is nearly full" in server.process.stderr.read()
    finally:
        run("umount", "--lazy", tmp_path)


def test_tokenizing_stops_when_its_client_leaves():
    def cpu_seconds():
        return sum(map(int, Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15])) / os.sysconf(
            "SC_CLK_TCK"
        )

    with capped() as server:
        with contextlib.ExitStack() as stack:
            before = cpu_seconds()
            opened(stack, server, raw("/tokenize", {"content": "1 " * (15 * MIB)}))
            until(lambda: cpu_seconds() > before + 1.5)
        time.sleep(0.5)
        before = cpu_seconds()
        time.sleep(1)
        assert cpu_seconds() - before < 0.1


def test_large_bodies_share_a_budget_and_small_ones_pass():
    with capped() as server, contextlib.ExitStack() as stack:
        for _ in range(4):
            opened(stack, server, head(CHAT, 128 * MIB) + b" " * (128 * MIB - 1))
        until(lambda: send(server, CHAT, HELLO | {"padding": " " * 3 * MIB})[0] == 503)
        assert send(server, CHAT, HELLO)[0] == 200
        stack.close()
        until(lambda: send(server, CHAT, HELLO | {"padding": " " * 3 * MIB})[0] == 200)


def padded(size):
    return json.dumps(HELLO).encode().ljust(size)


def nested(depth):
    return json.dumps(HELLO)[:-1] + f', "more": {"[" * (depth - 1)}{"]" * (depth - 1)}}}'


def with_values(count):
    return json.dumps(HELLO)[:-1] + f', "more": [{"0," * count}0]}}'


def with_schema(depth):
    schema = json.loads('{"items": ' * (depth - 1) + "{}" + "}" * (depth - 1))
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def saying(text):
    return HELLO | {"messages": [{"role": "user", "content": text}]}


def calling(count):
    call = {"function": {"name": "f", "arguments": f'{{"a": [{"0," * count}0]}}'}}
    return HELLO | {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def with_lists(count):
    return json.dumps(HELLO)[:-1] + f', "more": [{("[" * 100 + "]" * 100 + ",") * count}0]}}'


def echoing(choices):
    return {"prompt": [5] * 4000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": choices}


ZSTD = {"Content-Encoding": "zstd"}
# The arguments of a request just under each limit, of one far over it, and the status and words of its refusal.
LIMITS = {
    "body": (lambda: [CHAT, padded(128 * MIB)], lambda: [CHAT, padded(400 * MIB)], 413, "128 MiB"),
    "chunks": (lambda: [CHAT, iter([padded(128 * MIB)])], lambda: [CHAT, iter([padded(MIB)] * 400)], 413, "128 MiB"),
    "zstd": (
        lambda: [CHAT, zstandard.compress(padded(128 * MIB)), ZSTD],
        lambda: [CHAT, zstandard.compress(padded(100 * MIB)) * 500, ZSTD],
        413,
        "128 MiB",
    ),
    "depth": (lambda: [CHAT, nested(128)], lambda: [CHAT, nested(10_000_000)], 400, "128 deep"),
    "values": (lambda: [CHAT, with_values((1 << 22) - 50)], lambda: [CHAT, with_values(60_000_000)], 413, "values"),
    "schema": (lambda: [CHAT, with_schema(64)], lambda: [CHAT, with_schema(120)], 400, "64 deep"),
    "headers": (lambda: [CHAT, HELLO, {"a": "b" * 60_000}], lambda: [CHAT, HELLO, {"a": "b" * 9 * MIB}], 431, ""),
    "prompt": (lambda: [CHAT, saying("1" * 4050)], lambda: [CHAT, saying("word " * 25_000_000)], 400, "too long"),
    "shorter prompt": (lambda: [CHAT, HELLO], lambda: [CHAT, saying("word " * 200_000)], 400, "too long"),
    "messages": (
        lambda: [CHAT, HELLO | {"messages": saying("")["messages"] * 500}],
        lambda: [CHAT, HELLO | {"messages": saying("")["messages"] * 300_000}],
        400,
        "too long",
    ),
    "tokenize": (
        lambda: ["/tokenize", {"content": "lighthouse keeper\n" * (32 * MIB // 18)}],
        lambda: ["/tokenize", {"content": "word " * 25_000_000}],
        413,
        "32 MiB",
    ),
    "unbroken": (
        lambda: ["/tokenize", {"content": "a" * 3 * MIB}],
        lambda: [CHAT, saying("a" * 100 * MIB)],
        400,
        "too long",
    ),
    "arguments": (lambda: [CHAT, calling(100)], lambda: [CHAT, calling(60_000_000)], 413, "values"),
    "lists": (lambda: [CHAT, with_lists(10_000)], lambda: [CHAT, with_lists(400_000)], 413, "values"),
    "stop": (
        lambda: [CHAT, HELLO | {"n": 128, "stop": ["a" * 4096] * 64, "stop_token_ids": [7] * 4096}],
        lambda: [CHAT, HELLO | {"n": 128, "stop": "a" * 100 * MIB}],
        400,
        "4096 bytes",
    ),
    "echo": (lambda: ["/v1/completions", echoing(24)], lambda: ["/v1/completions", echoing(128)], 400, "`echo`"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_lets_pass_what_is_just_under_and_refuses_what_is_far_over(name):
    under, over, expected, words = LIMITS[name]
    with capped() as server:
        found, text = send(server, *under())
        assert found == 200, text
        route, body, *headers = over()
        body, began = json.dumps(body).encode() if isinstance(body, dict) else body, time.monotonic()
        found, text = send(server, route, body, *headers)
        print(f"{name}: refused in {time.monotonic() - began:.2f} s, upload included")
        assert found == expected and words in text, text


def test_memory_and_descriptors_stay_flat_over_ten_thousand_requests():
    tools = [{"name": "f", "input_schema": {"properties": {"a": {"type": "integer"}}}}]

    def one(seed):
        rng = random.Random(seed)
        text = " ".join(str(rng.random()) for _ in range(rng.randrange(1, 5)))
        route, body = rng.choice(
            [
                (CHAT, saying(text)),
                ("/v1/completions", {"prompt": text, "n": 2, "logprobs": 3}),
                ("/v1/responses", {"input": text, "max_output_tokens": 9}),
                ("/v1/messages", saying(text) | {"tools": tools, "tool_choice": {"type": "any"}}),
                ("/v1/systemone", {"state": text, "questions": {"a": {"type": "noul"}}}),
                ("/tokenize", {"content": text}),
                (CHAT, {"messages": text}),
            ]
        )
        data = raw(route, body | {"stream": rng.random() < 0.5})
        with socket.create_connection(server.address) as connection:
            ending = rng.randrange(6)
            connection.sendall(data[: rng.randrange(len(data))] if ending == 0 else data)
            if ending < 2:
                return time.sleep(rng.random() / 500)
            answer = connection.recv(20)
            while ending > 2 and connection.recv(MIB):
                pass
            return int(answer.split()[1])

    def measure(seeds):
        with ThreadPoolExecutor(12) as pool:
            assert set(pool.map(one, seeds)) == {None, 200, 400}
        until(lambda: [status(server)["queue"][key] for key in ["requests", "connections"]] == [0, 1])
        process = Path(f"/proc/{server.process.pid}")
        resident = int(re.search(r"VmRSS:\s+(\d+) kB", (process / "status").read_text())[1]) * 1024
        return resident, len(os.listdir(process / "fd"))

    with capped("--max-memory", "40MiB", "--context", 1024) as server:
        warm, after = measure(range(15_000)), measure(range(15_000, 25_000))
    print(f"{warm[0] / 1e6:.1f} MB and {warm[1]} descriptors, and then {after[0] / 1e6:.1f} MB and {after[1]}")
    # The first run fills what is bounded: the caches, remembered tokenizations and stored responses.
    assert after[0] < warm[0] + 5 * MIB and after[1] <= warm[1] + 1


def test_a_pause_changes_no_reply_and_counts_as_no_time(smol):
    body = {"prompt": "One day", "max_tokens": 300, "ignore_eos": True, "seed": 1}
    with capped(model=smol["Q8_0"]) as server, ThreadPoolExecutor() as pool:
        began, paused = time.monotonic(), pool.submit(server.post, "/v1/completions", **body)
        until(lambda: status(server)["totals"]["generated_tokens"] > 5)
        server.process.send_signal(signal.SIGSTOP)
        time.sleep(6)
        server.process.send_signal(signal.SIGCONT)
        reply, seconds = paused.result(), time.monotonic() - began
        assert reply["timings"]["predicted_ms"] / 1e3 < seconds - 5
        assert status(server)["totals"]["decode_seconds"] < seconds - 5
        assert server.post("/v1/completions", **body)["choices"] == reply["choices"]


def test_prometheus_reads_the_metrics():
    with capped() as server:
        usage = server.post(CHAT, **HELLO)["usage"]
        with urllib.request.urlopen(f"{server.url}/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert samples["dewar_prompt_tokens_total"] == usage["prompt_tokens"] and samples["dewar_ready"] == 1
    assert samples["dewar_generated_tokens_total"] == usage["completion_tokens"]
