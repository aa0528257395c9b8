"""`--engine splash`, against a strict fake of Splash's engine."""

import contextlib
import hashlib
import json
import os
import shlex
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import pytest
import tokenizers
from conftest import DEWAR, ROOT, refusal, run, started, until

FIXTURE = ROOT / "tests/fixtures/qwen3_5"
TOKENIZER = tokenizers.Tokenizer.from_file(str(FIXTURE / "tokenizer.json"))
HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "The keeper wrote down the weather, 灯台."


class Installation:
    def __init__(self, root):
        self.model, self.binary = root / "modèle one", root / "engine/splash"
        for folder in self.model / "target", self.model / "draft", self.model / "tokenizer", self.binary.parent:
            folder.mkdir(parents=True)
        for name in "tokenizer.json", "tokenizer_config.json":
            shutil.copy(FIXTURE / name, self.model / "tokenizer")
        template = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        opening = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
        (self.model / "tokenizer/chat_template.jinja").write_text(template + opening)
        files = {"target/model.safetensors": {"bytes": 3 << 30}, "tokenizer/tokenizer.json": {"bytes": 1 << 30}}
        (self.model / "model.json").write_text(json.dumps({"family": "qwen", "model": "Org/Tiny", "files": files}))
        (root / "release.json").write_text('{"version": "1.4.0"}')
        fake = shlex.join([sys.executable, str(ROOT / "tests/suites/fake_splash.py")])
        self.binary.write_text(f'#!/bin/sh\nexec {fake} "$@"\n')
        self.binary.chmod(0o755)
        self.flags = ["--engine", "splash", "--splash-binary", self.binary, "--splash-model", self.model]
        self.script()

    def script(self, text=TEXT, **more):
        plan = dict(stop=TOKENIZER.token_to_id("<|im_end|>"), tokens=TOKENIZER.encode(text).ids, **more)
        (self.model / "next.json").write_text(json.dumps(plan))
        (self.model / "next.json").replace(self.model / "script.json")

    def log(self, key):
        path = self.model / "asked.jsonl"
        return [
            entry for entry in map(json.loads, path.read_text().splitlines() if path.exists() else []) if key in entry
        ]

    def serve(self, *flags):
        return started([DEWAR, "serve", "--port", 0, *self.flags, *flags], "Serving")

    def failure(self, *flags):
        done = subprocess.run(
            [DEWAR, "serve", "--port", "0", *self.flags, *flags], capture_output=True, text=True, timeout=30
        )
        assert done.returncode == 1
        return done.stderr


@pytest.fixture
def splash(tmp_path):
    installation = Installation(tmp_path)
    yield installation
    assert not installation.log("broken")
    until(lambda: not any(is_alive(entry["pid"]) for entry in installation.log("pid")))


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0] != "Z"
    return False


def chat(server, **more):
    return server.post("/v1/chat/completions", **dict(messages=HELLO) | more)


def said(server, **more):
    return chat(server, **more)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("version", [11, 14])
def test_all_three_protocols_work_at_once_and_end_cleanly(splash, version):
    splash.script(version=version, pause=0.02)
    with splash.serve() as server, ThreadPoolExecutor() as pool:
        ours, theirs = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="-"),
            anthropic.Anthropic(base_url=server.url, api_key="-"),
        )
        asks = [
            lambda: "".join(
                c.choices[0].delta.content or ""
                for c in ours.chat.completions.create(model="m", messages=HELLO, stream=True)
            ),
            lambda: ours.responses.create(model="m", input="Hello").output_text,
            lambda: theirs.messages.create(model="m", max_tokens=4000, messages=HELLO).content[0].text,
        ]
        assert list(pool.map(lambda ask: ask(), asks * 2)) == [TEXT] * 6
        reply = chat(server)
        assert (reply["model"], reply["choices"][0]["finish_reason"]) == ("Org/Tiny", "stop")
        assert [reply["timings"][name] for name in ["cache_n", "draft_n", "draft_n_accepted"]] == [2, 7, 5]
        assert chat(server, max_tokens=4)["choices"][0]["finish_reason"] == "length"
        assert chat(server, max_tokens=70, ignore_eos=True)["usage"]["completion_tokens"] == 70
        assert server.post("/v1/completions", prompt="Hi", max_tokens=0)["usage"]["completion_tokens"] == 0
        status = server.status()
        assert (status["engine"], status["ane_ffn"]) == (
            {"name": "splash", "is_exact": False},
            {"state": "split", "share": 0.25},
        )
        server.process.terminate()
        assert server.process.wait() == 0 and splash.log("closed")
    assert splash.log("pid")[0]["arguments"] == [str(splash.model), "auto", "auto", "0", "--idle-release", "off"]


@pytest.mark.parametrize("version", [11, 14])
def test_a_grammar_holds_through_masks(splash, version):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["keeper"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    fallback = [TOKENIZER.encode(letter).ids[0] for letter in '{}":akepr']
    splash.script(version=version)
    with splash.serve() as server:
        for text in '{"a":"keeper"}', '{"a":"wrong"} and more':
            splash.script(text, fallback=fallback)
            reply = said(
                server, response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
            )
            assert json.loads(reply) == {"a": "keeper"}


def test_sampling_salts_and_scores_reach_the_child_as_splash_would_send_them(splash):
    def asked(**more):
        chat(server, **more)
        return splash.log("prompt")[-1]

    with splash.serve("--splash-conversation-salt") as server:
        first = asked()
        assert [first[name] for name in ["temperature", "top_p", "top_k"]] == pytest.approx([1, 0.95, 20])
        assert first["prompt"][-first["opening"] :] == TOKENIZER.encode("<|im_start|>assistant\n").ids
        odd = asked(temperature=0.001, seed=-2, top_k=-1, priority="background", cache_salt="tenant-a")
        assert [odd[name] for name in ["temperature", "top_k", "priority"]] == pytest.approx([0.01, 0, 2])
        assert odd["seed"] == 2**64 - 2 and asked(seed=-1)["seed"] != first["seed"]
        assert odd["salt"] == hashlib.blake2b(b"tenant-a", digest_size=16, person=b"splash-salt").hexdigest()
        later = asked(messages=[*HELLO, {"role": "assistant", "content": "Hi"}, *HELLO])
        assert later["salt"] == first["salt"] != asked(messages=[{"role": "user", "content": "Bye"}])["salt"]
        for field, value in [("logprobs", True), ("logit_bias", {"5": 1}), ("temperature", 3), ("top_p", 0)]:
            status, error = refusal(server, "/v1/chat/completions", messages=HELLO, **{field: value})
            assert (status, error["param"]) == (400, field)
        question = {"type": "choice", "criteria": {"low": None, "middle": None, "high": None}}
        assert server.post("/v1/systemone", state="x", questions={"q": question})["answers"]["q"]["choice"] == "high"


def test_the_childs_errors_keep_their_meaning(splash):
    with splash.serve() as server:
        for error, status in [
            (["capacity_exhausted"], 400),
            (["resource_timeout", True], 503),
            (["deadline_exceeded"], 504),
            (["novel"], 500),
        ]:
            splash.script(error=error)
            found, body = refusal(server, "/v1/chat/completions", messages=HELLO)
            assert found == status and error[0] in body["message"]
        assert server.status()["engine_restarts"] == 0


@pytest.mark.parametrize("deaf", [False, True])
def test_a_stop_string_or_token_cancels_and_does_not_wait_for_the_child(splash, deaf):
    splash.script(TEXT * 30, pause=0.02, deaf=deaf)
    with splash.serve() as server:
        assert said(server, stop=" wrote") == "The keeper"
        assert said(server, stop_token_ids=TOKENIZER.encode(TEXT).ids[:1]) == ""
        until(lambda: len(splash.log("cancel")) == 2)
        splash.script()
        assert said(server) == TEXT
        until(lambda: server.status()["queue"]["running"] == 0)


@pytest.mark.parametrize("fault", ["mid-frame", "mid-reply", "garbage"])
def test_a_child_that_fails_is_started_again_and_meanwhile_clients_are_told_to_wait(splash, fault):
    with splash.serve() as server:
        splash.script(fault=fault, slow_start=1.5)
        assert (
            refusal(server, "/v1/chat/completions", messages=HELLO)[0]
            == refusal(server, "/v1/chat/completions", messages=HELLO)[0]
            == 503
        )
        assert server.status()["state"] == "restarting"
        splash.script()
        until(lambda: server.status()["state"] == "ready")
        assert said(server) == TEXT and server.status()["engine_restarts"] == 1
    assert splash.log("pid")[1]["arguments"][-2:] == ["--relaunch-context", "2048"]


def test_progress_may_start_from_nothing(splash):
    splash.script(cached=0)
    body = json.dumps(dict(messages=HELLO, stream=True, return_progress=True)).encode()
    with splash.serve() as server, urllib.request.urlopen(f"{server.url}/v1/chat/completions", body) as response:
        chunks = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    read = [chunk["prompt_progress"]["processed"] for chunk in chunks if "prompt_progress" in chunk]
    assert read == [0, splash.log("prompt")[0]["prompt_count"]] and chunks[-1]["choices"][0]["finish_reason"] == "stop"


def test_a_start_that_fails_says_why(splash):
    splash.script(last_words="Metal is not available")
    assert "ended before it was ready. Metal is not available" in splash.failure()
    splash.script(version=8)
    assert "speaks protocol 8, and Dewar speaks 11 and 14" in splash.failure()
    assert "--splash-model, not --model" in splash.failure("--model", "smol")
    assert "--cache-disk" in splash.failure("--splash-persistent-cache", "--cache-disk", "off")


def test_even_a_stubborn_child_does_not_outlive_a_dewar_that_is_killed(splash):
    splash.script(stubborn=True)
    with splash.serve():
        assert is_alive(splash.log("pid")[0]["pid"])
    until(lambda: not is_alive(splash.log("pid")[0]["pid"]))


def test_check_starts_nothing_and_run_gives_the_child_the_same_options(splash, home):
    flags = [
        "--disable-ane",
        "--splash-persistent-cache",
        "--context",
        999,
        "--splash-arg",
        "--verify-rows",
        "--splash-arg",
        "all",
    ]
    found = [*splash.flags[:2], *splash.flags[4:], *flags]
    report = run(
        DEWAR, "serve", "--check", *found, env=os.environ | {"SPLASH_HOME": str(splash.binary.parents[1])}
    ).stdout
    assert "Splash 1.4.0" in report and "weights 3.00 GiB" in report and not splash.log("pid")
    assert run(DEWAR, "run", *splash.flags, *flags, "Hello").stdout.strip() == TEXT and splash.log("closed")
    arguments = splash.log("pid")[0]["arguments"]
    options = dict(zip(arguments[4::2], arguments[5::2], strict=True))
    assert arguments[1:4] == ["999", "auto", str(10 << 30)] and Path(options.pop("--cache-dir")).is_relative_to(home)
    assert options == {"--idle-release": "off", "--ane": "off", "--persistent-cache": "on", "--verify-rows": "all"}


def test_the_comparison_with_plain_splash_tells_equal_replies_from_others(splash, tmp_path):
    def compare():
        command = [sys.executable, ROOT / "tools/compare_splash.py", "compare", server.url, tmp_path / "plain.json"]
        return subprocess.run(command, capture_output=True).returncode

    with splash.serve() as server:
        run(sys.executable, ROOT / "tools/compare_splash.py", "record", server.url, tmp_path / "plain.json")
        assert compare() == 0
        splash.script("Something else")
        assert compare() == 1
