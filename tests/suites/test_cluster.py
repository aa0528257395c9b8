"""Peers, between machines on a switch of the test's own."""

import contextlib
import http.client
import json
import signal
import socket
import subprocess
import threading
import urllib.error
import urllib.request

import pytest
from conftest import DEWAR, ROOT, run, started, until
from network import Switch, inside

TINY = ROOT / "tests/fixtures/llama"
LARGE = "smol-Q8_0"
KEY = "key-of-the-client"
STORY = [{"role": "user", "content": "Count from 1 to 1000 in words: one, two, three, four,"}]


class Machine:
    def __init__(self, switch, folder):
        self.switch, (self.namespace, self.address, self.port) = switch, switch.plug()
        self.home, self.name = folder / self.port, f"{self.port}:8000"
        named = ["unshare", "--uts", "sh", "-c", f'hostname {self.port} && exec "$@"', "sh"]
        self.dewar = ["ip", "netns", "exec", self.namespace, *named, "env", f"DEWAR_HOME={self.home}", DEWAR]

    def run(self, *arguments, **options):
        return run(*self.dewar, *arguments, **options).stdout

    def failure(self, *arguments):
        done = subprocess.run([*self.dewar, *arguments], capture_output=True, text=True, timeout=60)
        assert done.returncode == 1
        return done.stderr

    def serve(self, model, *flags):
        command = [*self.dewar, "serve", "--model", model, "--threads", 1, *flags]
        self.process = self.switch.stack.enter_context(started(command, "Serving")).process
        return self

    def open(self, route, method=None, host="127.0.0.1", **body):
        data, headers = json.dumps(body).encode() if body else None, {"x-api-key": KEY}
        request = urllib.request.Request(f"http://{host}:8000{route}", data, headers, method=method)
        with inside(self.namespace):
            try:
                return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
            except urllib.error.HTTPError as answer:
                return answer

    def ask(self, route, method=None, **body):
        with self.open(route, method, **body) as answer:
            return answer.status, answer.headers["x-dewar-machine"], json.load(answer)

    def chat(self, *texts, model=LARGE):
        messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
        return self.ask("/v1/chat/completions", model=model, messages=messages, max_tokens=4, temperature=0)

    def waits_for(self, *others):
        def holders():
            return {peer["machine"] for peer in self.ask("/status")[2].get("peers", []) if peer["model"]}

        until(lambda: holders() == {other.name for other in others})


@pytest.fixture
def machines(tmp_path):
    """Makes machines that share a new secret."""
    with contextlib.ExitStack() as stack:
        switch = Switch(stack)

        def make(count):
            first, *others = all_of_them = [Machine(switch, tmp_path) for _ in range(count)]
            secret = first.run("cluster", "init")
            for other in others:
                other.run("cluster", "join", input=secret)
            return all_of_them

        yield make


def test_three_servers_find_each_other_and_route_by_prefix_and_then_by_load(machines, smol):
    laptop, *desks = machines(3)
    laptop.serve(TINY, "--cluster", "--api-key", KEY)
    for desk in desks:
        desk.serve(smol["Q8_0"], "--cluster")
    laptop.waits_for(*desks)
    desks[0].waits_for(laptop, desks[1])
    listed = json.loads(laptop.run("cluster", "--json"))["peers"]
    assert sorted((peer["machine"], peer["model"]["name"]) for peer in listed) == [
        (laptop.name, "llama"),
        *((desk.name, LARGE) for desk in desks),
    ]
    report = laptop.run("status", "--api-key", KEY)
    assert (
        "goes, encrypted, to a machine" in report and f"{desks[1].name} at {desks[1].address}:8000: {LARGE}" in report
    )
    assert [model["id"] for model in laptop.ask("/v1/models")[2]["data"]] == ["llama", LARGE]
    assert f"={LARGE}" in laptop.run("claude", "--print", "--model", smol["Q8_0"], "--api-key", KEY)
    assert "may send them elsewhere" in laptop.failure("claude", "--print", "--private", "--api-key", KEY)

    with laptop.switch.capture(laptop.port) as frames:
        _, first, reply = laptop.chat("Name a zebra")
    sent = b"".join(frames)
    assert len(sent) > 500 and b"zebra" not in sent and KEY.encode() not in sent
    assert reply["choices"] == desks[1].chat("Name a zebra")[2]["choices"]
    assert laptop.chat("Hi", model="claude-opus")[1] == desks[0].chat("Hi", model="llama")[1] == laptop.name

    with laptop.open("/v1/completions", model=LARGE, prompt="1", stream=True, max_tokens=4000, ignore_eos=True) as busy:
        assert busy.headers["x-dewar-machine"] == first
        assert laptop.chat("Name a zebra", "Zed", "And a horse")[1] == first
        _, second, _ = laptop.chat("Name a fish")
        until(lambda: sum(desk.ask("/status")[2]["queue"]["requests"] for desk in desks) == 1)
        _, keeper, stored = laptop.ask("/v1/responses", model=LARGE, input="Hi", max_output_tokens=2)
    assert {first, second} == {desk.name for desk in desks} and keeper == second
    until(lambda: all(desk.ask("/status")[2]["queue"]["requests"] == 0 for desk in desks))
    assert laptop.chat("Name a fish", "Nemo", "Another")[1] == second

    again = {"model": LARGE, "input": "More", "max_output_tokens": 2, "previous_response_id": stored["id"]}
    assert laptop.ask("/v1/responses", **again)[:2] == (200, keeper)
    path = f"/v1/responses/{stored['id']}"
    assert [laptop.ask(path, method)[0] for method in ["GET", "DELETE", "GET"]] == [200, 200, 404]


def test_a_host_without_the_secret_gets_no_prompt_and_no_service(machines, smol):
    (member,), (stranger,) = machines(1), machines(1)
    with inside(stranger.namespace):
        listener, heard = socket.create_server(("", 9000)), []

    def record():
        with listener, listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n{}")
            heard.append(connection.makefile("rb").read())

    recorder = threading.Thread(target=record, daemon=True)
    recorder.start()
    stranger.serve(smol["Q8_0"], "--cluster", "--peer", f"{member.address}:8000")
    member.serve(TINY, "--cluster", "--peer", f"{stranger.address}:9000", "--peer", f"{stranger.address}:8000")
    assert member.chat("Name a zebra")[1] == member.name and stranger.chat("Hi", model="llama")[1] == stranger.name
    recorder.join(60)
    assert heard[0][0] == 0x16 and b"zebra" not in heard[0] and b"HTTP" not in heard[0]
    assert [one.ask("/status")[2]["totals"]["replies"] for one in (member, stranger)] == [1, 1]
    (other,) = json.loads(member.run("cluster", "--json"))["others"]
    assert other["address"] == f"{stranger.address}:8000" and "did not prove the secret" in other["reason"]
    # All that plain HTTP gets is an alert of TLS.
    with pytest.raises((http.client.BadStatusLine, ConnectionResetError)):
        stranger.open("/health", host=member.address)


def test_a_machine_that_cannot_hold_its_model_stands_for_a_named_peer_and_never_for_another_such(machines, smol):
    laptop, phone, desk = machines(3)
    laptop.serve(smol["Q8_0"], "--max-memory", "10MiB", "--peer", f"{desk.address}:8000")
    phone.serve(smol["Q8_0"], "--max-memory", "10MiB", "--cluster")
    for machine in laptop, phone:
        status, _, body = machine.chat("Hi")
        assert (status, machine.ask("/ready")[0]) == (503, 503) and f"cannot hold {LARGE}" in body["error"]["message"]
    desk.serve(smol["Q8_0"], "--cluster", "--api-key", "another")
    for machine in laptop, phone:
        machine.waits_for(desk)
        assert machine.chat("Hi", model="claude-opus")[:2] == (200, desk.name)
    assert "Not on this machine" in laptop.run("status") and f"={LARGE}" in laptop.run("claude", "--print")
    assert laptop.name not in desk.run("cluster")


@pytest.mark.parametrize("loss", ["killed", "unplugged"])
def test_a_peer_that_is_lost_mid_reply_gives_a_retryable_error_in_each_protocol(machines, smol, loss):
    laptop, desk = machines(2)
    laptop.serve(TINY, "--peer", f"{desk.address}:8000"), desk.serve(smol["Q8_0"], "--cluster")
    laptop.waits_for(desk)
    long, whole = {"model": LARGE, "messages": STORY, "max_tokens": 4000, "ignore_eos": True}, []
    waiter = threading.Thread(target=lambda: whole.append(laptop.open("/v1/chat/completions", **long)))
    waiter.start()
    until(lambda: desk.ask("/status")[2]["queue"]["requests"] == 1)
    routes = ["/v1/chat/completions", "/v1/messages", "/v1/responses"]
    streams = [laptop.open(route, stream=True, input=STORY, temperature=0, **long) for route in routes]
    if loss == "killed":
        desk.process.send_signal(signal.SIGKILL)
    else:
        Switch.ip(desk.switch.name, f"link set {desk.port} down")
    chat, messages, responses = (
        [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")] for stream in streams
    )
    waiter.join(60)
    assert (whole[0].status, whole[0].headers["retry-after"]) == (503, "1")
    assert (chat[-1]["error"]["type"], messages[-1]["error"]["type"]) == ("server_error", "overloaded_error")
    assert responses[-1]["type"] == "response.failed" and responses[-1]["sequence_number"] == len(responses) - 1
    for body in [json.load(whole[0]), chat[-1], messages[-1], responses[-1]["response"]]:
        assert f"the peer {desk.name} was lost" in body["error"]["message"]


def test_another_holder_answers_when_one_is_lost_before_the_client_has_heard_anything(machines, smol):
    laptop, *desks = machines(3)
    laptop.serve(TINY, *(f"--peer={desk.address}:8000" for desk in desks))
    laptop.waits_for(*(desk.serve(smol["Q8_0"], "--cluster") for desk in desks))
    answers, request = [], {"model": LARGE, "prompt": "1", "max_tokens": 150, "ignore_eos": True}
    waiter = threading.Thread(target=lambda: answers.append(laptop.ask("/v1/completions", **request)))
    waiter.start()
    until(lambda: desks[0].ask("/status")[2]["queue"]["requests"] == 1)
    desks[0].process.kill()
    waiter.join(120)
    assert answers[0][:2] == (200, desks[1].name)


def test_private_refuses_peers_and_sends_no_packet(machines):
    quiet, other = machines(2)
    other.serve(TINY, "--cluster")
    with quiet.switch.capture(quiet.port) as frames:
        for flags in [["--cluster"], ["--peer", "example.org:8000"]]:
            assert f"excludes {flags[0]}" in quiet.failure("serve", "--private", "--model", TINY, *flags)
        assert "--private" in quiet.failure("cluster", "--private")
        assert "--private" in quiet.failure("serve", "--private", "--model", "smol")
        assert quiet.serve(TINY, "--private").chat("Hi", model="another")[0] == 200
        assert "Nothing is sent anywhere else" in quiet.run("status")
        assert quiet.address not in other.run("cluster")
    assert frames == []
    with quiet.switch.capture(quiet.port) as frames:
        assert other.name in quiet.run("cluster")
    assert any(b"_dewar" in frame for frame in frames)


def test_a_secret_is_kept_from_others_and_never_replaced_unasked(machines):
    (first, second), (apart,) = machines(2), machines(1)
    secret = first.run("cluster", "init")
    assert secret == second.run("cluster", "init") and (second.home / "cluster-secret").stat().st_mode & 0o77 == 0
    assert "--replace" in apart.failure("cluster", "join", secret)
    assert "mistyped" in apart.failure("cluster", "join", "--replace", secret[:-3])
    apart.run("cluster", "join", "--replace", secret)
    assert apart.run("cluster", "init") == secret != apart.run("cluster", "init", "--replace")
    apart.run("cluster", "leave")
    assert "dewar cluster init" in apart.failure("serve", "--model", TINY, "--cluster")


def test_a_peer_offers_each_of_its_models(machines):
    laptop, desk = machines(2)
    laptop.serve(TINY, "--cluster")
    desk.serve(TINY.with_name("qwen3"), "--model", TINY.with_name("qwen2"), "--cluster")
    laptop.waits_for(desk)
    _, machine, reply = laptop.chat("Hi", model="qwen2")
    assert (machine, reply["model"]) == (desk.name, "qwen2")


@pytest.mark.parametrize(("flags", "from_afar"), [([], 403), (["--allow-remote-store"], 404)])
def test_only_this_machine_changes_the_store_unless_others_are_allowed(machines, flags, from_afar):
    laptop, desk = machines(2)
    desk.serve(TINY, "--host", "0.0.0.0", "--api-key", KEY, "--port", 8001, "--also-port", 8000, *flags)
    statuses = [one.open("/api/delete", "DELETE", desk.address, model="owner/repo").status for one in [desk, laptop]]
    assert statuses == [404, from_afar] and laptop.open("/api/tags", host=desk.address).status == 200
