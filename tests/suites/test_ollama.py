"""Ollama's real clients against Dewar, which runs the store that a real Ollama made. `.ci/install` provides them."""

import json
import os
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import ollama
import pytest
from conftest import DEWAR, pulled, run, started, tool, until

TOOLS = Path(os.environ.get("DEWAR_CI_TOOLS", Path.home() / ".cache/dewar-ci"))
OLLAMA = TOOLS / "ollama/bin/ollama"
GREEDY = {"temperature": 0, "num_predict": 6, "repeat_penalty": 1}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def exchange(url, route, body=None):
    """The status, and each line."""
    request = urllib.request.Request(url + route, body and json.dumps(body).encode())
    try:
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.status, [json.loads(line) for line in response]
    except urllib.error.HTTPError as error:
        return error.code, [json.load(error)]


def command(url, home, *arguments):
    return run(OLLAMA, *arguments, env={"OLLAMA_HOST": url, "HOME": str(home)}, stdin=subprocess.DEVNULL).stdout


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("ollama")


@pytest.fixture(scope="module")
def real(smol, store):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    url = "http://{}:{}".format(*address)
    settings = {"OLLAMA_HOST": url, "HOME": str(store), "OLLAMA_NO_CLOUD": "1"}
    (store / "minilm").symlink_to(pulled("sentence-transformers/all-MiniLM-L6-v2", store / "dewar"))
    tool("convert_with_llama_cpp.py", store, store / "minilm")
    with subprocess.Popen(
        [OLLAMA, "serve"], env=settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            until(lambda: socket.socket().connect_ex(address) == 0)
            for name, text in [
                ("smol", f"FROM {smol['Q8_0']}\nSYSTEM You are terse."),
                ("minilm", "FROM ./minilm.gguf"),
            ]:
                (store / "Modelfile").write_text(text)
                command(url, store, "create", f"my-{name}", "--file", store / "Modelfile")
            yield url
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def dewar(real, store):
    def files():
        return {path: (path.stat().st_mtime_ns, path.stat().st_nlink) for path in (store / ".ollama/models").rglob("*")}

    before, environment = files(), ["env", f"OLLAMA_MODELS={store}/.ollama/models", f"DEWAR_HOME={store}/empty"]
    with started([*environment, DEWAR, "serve", "--port", 0, "--on-demand", "--temperature", 0], "Serving") as server:
        yield server.url
    assert files() == before


def missing(ours, theirs, path=""):
    """The fields of theirs that ours lacks, or has in another type."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return [gap for key in theirs for gap in missing(ours.get(key), theirs[key], f"{path}/{key}")]
    if isinstance(theirs, list) and isinstance(ours, list):
        return missing(ours[0] if ours else None, theirs[0], path) if theirs else []
    return [] if type(ours) is type(theirs) else [path]


@pytest.mark.parametrize(
    ("route", "body", "equal"),
    [
        (
            "/api/chat",
            {"messages": QUESTION, "options": GREEDY, "stream": False},
            "model message done_reason eval_count prompt_eval_count",
        ),
        ("/api/chat", {"messages": QUESTION, "options": GREEDY, "logprobs": True, "top_logprobs": 2}, "message done"),
        (
            "/api/generate",
            {"prompt": QUESTION[0]["content"], "options": GREEDY, "stream": False},
            "response done_reason",
        ),
        ("/api/generate", {"prompt": "one two three", "options": GREEDY | {"num_predict": 2}, "raw": True}, "response"),
        ("/api/chat", {"messages": QUESTION, "think": True}, ""),
        ("/api/generate", {}, "response done done_reason"),
        ("/api/ps", None, ""),
        ("/api/chat", {"keep_alive": 0}, "message done_reason"),
        ("/api/embed", {"model": "my-minilm", "input": ["a flask", "of tea"]}, "model prompt_eval_count"),
        ("/api/embeddings", {"model": "my-minilm", "prompt": "a flask"}, ""),
        ("/api/show", {}, ""),
        ("/api/show", {"model": "absent"}, "error"),
        ("/api/tags", None, ""),
        ("/api/version", None, ""),
    ],
)
def test_replies_have_the_fields_of_ollamas(real, dewar, route, body, equal):
    body = None if body is None else {"model": "my-smol"} | body
    (status, ours), (expected, theirs) = exchange(dewar, route, body), exchange(real, route, body)
    assert status == expected
    for own, other in [(ours[0], theirs[0]), (ours[-1], theirs[-1])]:
        # Dewar shows only the keys that clients read, and no tensors.
        assert [gap for gap in missing(own, other) if not gap.startswith(("/model_info/", "/tensors"))] == []
        assert [own[key] for key in equal.split()] == [other[key] for key in equal.split()]
    for key in {"embedding", "embeddings"} & ours[0].keys():
        own, other = (np.ravel(lines[0][key]) for lines in [ours, theirs])
        assert own @ other / np.linalg.norm(own) / np.linalg.norm(other) > 0.999


def test_its_command(dewar, tmp_path):
    assert {"my-smol:latest", "my-minilm:latest"} <= set(command(dewar, tmp_path, "list").split())
    assert "context length 8192" in " ".join(command(dewar, tmp_path, "show", "my-smol").split())
    assert "Paris" in command(dewar, tmp_path, "run", "my-smol", QUESTION[0]["content"])
    (line,) = [line for line in command(dewar, tmp_path, "ps").splitlines() if "my-smol" in line]
    assert "100% CPU" in line and "Forever" in line
    command(dewar, tmp_path, "stop", "my-smol")
    assert "my-smol" not in command(dewar, tmp_path, "ps")


def test_its_python_library(dewar):
    client, schema = ollama.Client(dewar), {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
    assert "Paris" in "".join(part.message.content for part in client.chat("my-smol", QUESTION, stream=True))
    assert json.loads(
        client.generate("my-smol", "Count.", format=schema | {"additionalProperties": False}).response
    ) == {"a": 1}
    assert len(client.embed("my-minilm", ["a", "b"], dimensions=16, keep_alive="1h").embeddings[1]) == 16
    assert client.show("my-minilm").capabilities == ["embedding"]
    assert {model.model for model in client.ps().models} == {model.model for model in client.list().models}
    steps = list(client.pull("hf.co/cross-encoder/ms-marco-MiniLM-L6-v2", stream=True))
    assert steps[-1].status == "success" and any(step.completed for step in steps) and len(client.list().models) == 3
    assert client.delete("cross-encoder/ms-marco-MiniLM-L6-v2").status == "success" and len(client.list().models) == 2


def test_its_javascript_library(dewar):
    script = f"""
        import {{ Ollama }} from "ollama";
        const client = new Ollama({{ host: "{dewar}" }});
        let text = "";
        const messages = {json.dumps(QUESTION)};
        for await (const part of await client.chat({{ model: "my-smol", messages, stream: true }}))
            text += part.message.content;
        const [vector] = (await client.embed({{ model: "my-minilm", input: "a" }})).embeddings;
        console.log(JSON.stringify([text.includes("Paris"), vector.length, (await client.list()).models.length]));
    """
    done = run(TOOLS / "ollama/bin/node", "--input-type=module", "--eval", script, cwd=TOOLS / "ollama-js")
    assert json.loads(done.stdout) == [True, 384, 2]


def test_aider(dewar, tmp_path):
    # With these it asks nothing of any other server.
    (metadata := tmp_path / "metadata.json").write_text('{"ollama_chat/my-smol": {"max_input_tokens": 8192}}')
    (tmp_path / ".aider/caches").mkdir(parents=True)
    (tmp_path / ".aider/caches/model_prices_and_context_window.json").write_text('{"none": {}}')
    settings = {
        "HOME": str(tmp_path),
        "PATH": os.defpath,
        "OLLAMA_API_BASE": dewar,
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    flags = "--no-git --no-check-update --no-show-release-notes --analytics-disable --no-pretty --chat-mode ask"
    model = ["--model", "ollama_chat/my-smol", "--model-metadata-file", metadata, "--message", QUESTION[0]["content"]]
    done = run(
        TOOLS / "aider-chat/bin/aider", *flags.split(), *model, env=settings, cwd=tmp_path, stdin=subprocess.DEVNULL
    )
    assert "Paris" in done.stdout and "Tokens:" in done.stdout, done.stdout
