"""Suites that need Python, the model hub or llama.cpp. `.ci/run` sets them up. A missing input is a failure."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import tokenizers
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BUILD = TARGET / os.environ.get("DEWAR_TEST_BUILD", "release")
DEWAR = BUILD / "dewar"
TEMPLATES = Path(os.environ.get("DEWAR_TEST_TEMPLATES", ROOT.parent / "shared/data/templates"))
GENERATED = Path(os.environ.get("DEWAR_TEST_GENERATED", TARGET / "generated"))
GGUF_TYPES = ["BF16", "F16", "Q8_0", "Q4_0", "Q4_K_M"]


def run(*command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def tool(name, *arguments):
    run(sys.executable, ROOT / "tools" / name, *arguments)


def llama_cpp(program):
    return Path(os.environ["LLAMA_CPP_BIN"]) / program


def generated(name, write, *inputs):
    """The folder that `write` fills. It is kept between runs, until anything changes that it could depend on."""
    sources = [*sorted(ROOT.glob("tools/**/*.py")), ROOT / "tests/suites/requirements.txt", write.__code__.co_filename]
    quantizer = llama_cpp("llama-quantize").stat().st_mtime
    key = hashlib.sha256(repr([[Path(file).read_bytes() for file in sources], quantizer, inputs]).encode())
    folder, unfinished = GENERATED / name / key.hexdigest()[:16], GENERATED / name / "unfinished"
    GENERATED.mkdir(parents=True, exist_ok=True)
    with FileLock(GENERATED / f"{name}.lock"):
        if not folder.exists():
            shutil.rmtree(folder.parent, ignore_errors=True)
            unfinished.mkdir(parents=True)
            write(unfinished)
            unfinished.rename(folder)
    return folder


def pytest_collection_modifyitems(items):
    for item in items:
        if "templates" in item.fixturenames:
            item.add_marker(pytest.mark.templates)


@pytest.fixture(scope="session")
def templates():
    assert TEMPLATES.is_dir(), f"{TEMPLATES} must hold the publishers' templates; DEWAR_TEST_TEMPLATES names another"
    return TEMPLATES


class Server:
    def __init__(self, url, process):
        self.url, self.process = url, process

    def status(self):
        with urllib.request.urlopen(f"{self.url}/status", timeout=600) as response:
            return json.load(response)

    def post(self, route, **body):
        request = urllib.request.Request(
            self.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)

    def peak_memory(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) << 10


def until(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.03)


def refusal(server, route, **body):
    """The status and the error of a request that must fail."""
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.post(route, **body)
    return caught.value.code, json.load(caught.value)["error"]


@contextlib.contextmanager
def started(command, announcement):
    """Runs a server that prints its address in a line with `announcement` once it is ready."""
    with subprocess.Popen([str(part) for part in command], stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = []
            for line in process.stderr:
                lines.append(line)
                if announcement in line:
                    port = re.search(r"http://(?:127\.0\.0\.1|0\.0\.0\.0):(\d+)", line)[1]
                    yield Server(f"http://127.0.0.1:{port}", process)
                    return
            pytest.fail("".join(lines[-20:]))
        finally:
            process.kill()


def serve(model, *flags):
    return started([DEWAR, "serve", "--port", 0, "--model", model, *flags], "Serving")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    path = tmp_path_factory.mktemp("home")
    # Models in other programs' stores would be run in place.
    os.environ["DEWAR_CONFIG"] = "off"
    os.environ.update(DEWAR_HOME=str(path), OLLAMA_MODELS=str(path / "ollama"), HF_HUB_CACHE=str(path / "hub"))
    return path


@pytest.fixture(scope="session")
def smol(home):
    """SmolLM2 as Dewar downloads it, and as each GGUF type. `DEWAR_TEST_SMOL` picks another size."""
    run(DEWAR, "run", "--model", os.environ.get("DEWAR_TEST_SMOL", "smol:135m"), "--max-tokens", 1, "Hello")
    (weights,) = home.glob("models/*/*/*/model.safetensors")

    def convert(folder):
        tool("to_gguf.py", weights.parent, folder / "smol-BF16.gguf")
        for kind in GGUF_TYPES[1:]:
            run(llama_cpp("llama-quantize"), folder / "smol-BF16.gguf", folder / f"smol-{kind}.gguf", kind)

    folder = generated("smol", convert, weights.relative_to(home))
    return {"folder": weights.parent} | {kind: folder / f"smol-{kind}.gguf" for kind in GGUF_TYPES}


def pulled(name, home):
    """A model's folder, in a store apart from the one that `smol` searches."""
    return Path(run(DEWAR, "pull", name, env=os.environ | {"DEWAR_HOME": str(home)}).stdout.strip())


@pytest.fixture(scope="session")
def greedy_smol(smol, tmp_path_factory):
    """For clients that send no temperature, and tests that must not depend on luck."""
    folder = shutil.copytree(smol["folder"], tmp_path_factory.mktemp("greedy") / "greedy")
    (folder / "generation_config.json").write_text('{"do_sample": false}')
    return folder


@pytest.fixture(scope="session")
def scripted_model(smol, templates, tmp_path_factory):
    """SmolLM2's tokenizer, with Qwen's tags as tokens, and Qwen3.6's template."""
    folder = shutil.copytree(smol["folder"], tmp_path_factory.mktemp("scripted") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tags = [f"<{slash}{name}>" for name in ["think", "tool_call", "tool_response"] for slash in ["", "/"]]
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in tags])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(templates / "qwen3_6_v2.jinja", folder / "chat_template.jinja")
    return folder


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """Prose with code in it, from Python's language reference."""
    path, names = tmp_path_factory.mktemp("prose") / "text.txt", ["execmodel", "function", "exceptions", "specialnames"]
    path.write_text("\n".join(topics[name] for name in names), encoding="utf-8")
    return path
