"""A server in the background, the config file, and the commands that people know from elsewhere."""

import json
import subprocess

import pytest
from conftest import DEWAR, ROOT, Server, refusal, until
from tokenizers import Tokenizer

LLAMA, QWEN = ROOT / "tests/fixtures/llama", ROOT / "tests/fixtures/qwen3"


def dewar(*arguments, fails=False):
    done = subprocess.run([DEWAR, *map(str, arguments)], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert bool(done.returncode) == fails, done.stderr
    return done.stderr if fails else done.stdout


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("DEWAR_HOME", str(tmp_path))
    monkeypatch.delenv("DEWAR_CONFIG")
    (tmp_path / "config.toml").touch()
    yield tmp_path / "config.toml"
    dewar("--config", "off", "stop", "--all")


def detached(*arguments):
    dewar("serve", *arguments, "--detach", "--port", 0)
    (listed,) = json.loads(dewar("ps", "--json"))["servers"]
    return Server(listed["url"], None), listed["url"].rsplit(":", 1)[1]


def test_a_server_is_left_in_the_background_and_found_again():
    assert "nowhere" in dewar("serve", "./nowhere", "--detach", "--port", 0, fails=True)
    server, port = detached(LLAMA, "--idle-release", 1)
    server.post("/v1/completions", prompt="Hi", max_tokens=1)
    until(lambda: "/v1/completions" in dewar("logs"))
    until(lambda: "released while idle" in dewar("status", "--port", port))
    process = server.status()["process_id"]
    assert f"process {process}," in dewar("status", "--port", port) and "BF16" in dewar("status", "--port", port)
    assert dewar("ps").splitlines()[1].split()[:3] == [str(process), f"127.0.0.1:{port}", "llama"]
    assert "Stopped" in dewar("stop") and "No server is running" in dewar("ps")
    assert "no server is running" in dewar("stop", fails=True) and "Serving" in dewar("logs")


def test_each_model_gets_its_own_table_and_tokens_become_text(config):
    config.write_text(f"model = ['{LLAMA}', '{QWEN}']\ncontext = 100\n[models.'{QWEN}']\ncontext = 200\n")
    server, _ = detached()
    assert {model["name"]: model["context"] for model in server.status()["models"]} == {"llama": 100, "qwen3": 200}
    text = "Grüße, 世界"
    tokens = Tokenizer.from_file(str(LLAMA / "tokenizer.json")).encode(text, add_special_tokens=False).ids
    assert server.post("/detokenize", tokens=tokens)["content"] == text
    assert refusal(server, "/detokenize", tokens=[1 << 30])[1]["param"] == "tokens"


def test_doctor_says_where_each_value_came_from(config, monkeypatch):
    lines = [
        "threads = 2",
        "kv_cache = 'f16'",
        "context = 100",
        "draft = 'off'",
        f"[models.'{LLAMA}']",
        "context = 200",
    ]
    config.write_text("\r\n".join(lines), "utf-8-sig")
    monkeypatch.setenv("DEWAR_DRAFT", "lookup")
    report = dewar("doctor", LLAMA, "--threads", 1)
    assert "--threads 1, from the command line" in report and "--draft lookup, from DEWAR_DRAFT" in report
    assert f"--kv-cache f16, from {config}, line 2" in report and f"--context 200, from {config}, line 6" in report


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("threads = 1\n\ncontxt = 5", "line 3: there is no option `contxt`; did you mean `context`?"),
        ("context = 'much'", "line 1: `context` "),
        ("[models.a]\nport = 1", "line 2: `port` is for all models"),
        ("# Notes\ncontext =", "line 2: "),
    ],
)
def test_a_fault_in_the_file_names_its_line(config, text, fault):
    config.write_text(text)
    assert f"{config}, {fault}" in dewar("ls", fails=True)


def test_a_model_is_shown_and_a_context_takes_a_unit():
    stated = json.loads((LLAMA / "config.json").read_text())["max_position_embeddings"]
    assert json.loads(dewar("show", LLAMA, "--json"))["context"] == stated
    assert "32768" in dewar("doctor", LLAMA, "--context", "32k", fails=True)
    assert dewar("ls") == dewar("list")


def store(home, name):
    repo = home / "models" / name
    (repo / "abc").mkdir(parents=True)
    size = (repo / "abc/m.gguf").write_bytes(LLAMA.with_suffix(".gguf").read_bytes())
    (repo / "main.json").write_text(json.dumps({"version": 1, "commit": "abc", "files": {"m.gguf": size}}))


def test_several_models_are_removed_and_a_missing_one_holds_up_none(tmp_path):
    for name in ["owner/a", "owner/b", "owner/c"]:
        store(tmp_path, name)
    assert "owner/none" in dewar("rm", "owner/a", "owner/none", "owner/b", fails=True)
    assert [model["name"] for model in json.loads(dewar("ls", "--json"))["models"]] == ["owner/c"]


def test_run_has_a_server_load_the_model_and_stop_unloads_it(tmp_path):
    store(tmp_path, "owner/a")
    server, port = detached("--on-demand", "--offline")
    dewar("run", "--model", "owner/a", "--port", port, "--max-tokens", 2, "Hi")
    assert server.status()["totals"]["replies"] == 1
    assert "Unloading owner/a" in dewar("stop", "owner/a")
    until(lambda: all(model["state"] == "unloaded" for model in server.status()["models"]))
