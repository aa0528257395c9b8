"""Real weights: SmolLM3-3B and Granite MoE, as published and as llama.cpp's own converter writes them.

`LLAMA_CPP_SOURCE` names the folder that holds that converter. The suite needs 16 GB of memory and 25 GB of disk.
"""

import json
import math
import os
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conftest import DEWAR, ROOT, llama_cpp, run, serve
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.slow

MODELS = {"smollm3": "HuggingFaceTB/SmolLM3-3B", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
WINDOWS, WINDOW = 3, 512
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A city's weather", "parameters": CITY}}]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    """The folder as Dewar downloads it, and the GGUF files."""
    home = tmp_path_factory.mktemp(request.param)
    run(DEWAR, "pull", MODELS[request.param], env=os.environ | {"DEWAR_HOME": str(home)})
    (config,) = home.glob("models/*/*/*/config.json")
    files = {"folder": config.parent} | {kind: home / f"{kind}.gguf" for kind in ["BF16", "Q8_0", "Q4_0"]}
    converter = Path(os.environ["LLAMA_CPP_SOURCE"]) / "convert_hf_to_gguf.py"
    run(sys.executable, converter, config.parent, "--outtype", "bf16", "--outfile", files["BF16"])
    for kind in ["Q8_0", "Q4_0"]:
        run(llama_cpp("llama-quantize"), files["BF16"], files[kind], kind)
    yield files
    shutil.rmtree(home)


@pytest.fixture(scope="module")
def windows(model, prose):
    ids = AutoTokenizer.from_pretrained(model["folder"]).encode(prose.read_text("utf-8"))
    return [ids[start : start + WINDOW] for start in range(0, WINDOWS * WINDOW, WINDOW)]


def scores_on(server, windows):
    """The log-probability of each token but a window's first."""
    replies = [server.post("/v1/completions", prompt=ids, echo=True, logprobs=0, max_tokens=0) for ids in windows]
    return torch.tensor([reply["choices"][0]["logprobs"]["token_logprobs"][1:] for reply in replies])


def scores(path, windows):
    with serve(path, "--cache-disk", "off") as server:
        return scores_on(server, windows)


def reference_scores(folder, windows):
    ids = torch.tensor(windows)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
    return logits[:, :-1].log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]


def test_log_probabilities_are_those_of_transformers(model, windows):
    expected = reference_scores(model["folder"], windows[:1])
    for kind in ["folder", "BF16"]:
        error = (scores(model[kind], windows[:1]) - expected).abs().mean()
        print(f"{kind}: the mean is {expected.mean():.4f}, and a token is off by {error:.5f}")
        assert error < 0.03


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0"])
def test_perplexity_is_that_of_llama_cpp(model, windows, prose, kind):
    # llama.cpp scores the second half of each window.
    found = math.exp(-scores(model[kind], windows)[:, WINDOW // 2 :].mean())
    peer = run(
        llama_cpp("llama-perplexity"), "-m", model[kind], "-f", prose, "-c", WINDOW, "--chunks", WINDOWS, "-t", 2
    )
    expected = float(re.search(r"Final estimate: PPL = ([\d.]+)", peer.stdout + peer.stderr)[1])
    print(f"{kind}: {found:.3f}, and llama.cpp's {expected:.3f}")
    assert found == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("kind", ["folder", "Q4_0"])
def test_tokens_are_those_of_transformers(model, prose, kind):
    tokenizer = AutoTokenizer.from_pretrained(model["folder"])
    texts = [prose.read_text("utf-8"), "x = 1234567;\r\n\t// IT'S  灯台 🦀 e\u0301 ½\n\n", tokenizer.eos_token]
    with serve(model[kind]) as server:
        for text in texts:
            assert server.post("/tokenize", content=text)["tokens"] == tokenizer.encode(text, add_special_tokens=False)


def test_threads_drafts_neighbours_and_caches_change_no_bit(model, windows, tmp_path, monkeypatch):
    monkeypatch.setenv("DEWAR_HOME", str(tmp_path))
    # It ends by repeating itself, which gives the lookup something to draft.
    prompt = windows[0] + windows[1][:60] + windows[1][:30]

    def ask(server, prompt=prompt):
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=24, logprobs=2, temperature=0.3, seed=7)
        return reply["choices"], reply["timings"]

    with serve(model["Q4_0"], "--threads", 1, "--draft", "off", "--cache-disk", "off") as server:
        expected, _ = ask(server)
    with serve(model["Q4_0"], "--threads", 2) as server, ThreadPoolExecutor() as pool:
        among_others = list(pool.map(lambda one: ask(server, one), [prompt, windows[2][:99], windows[2][99:140]]))[0]
        from_memory = ask(server)
        server.process.terminate()
        assert server.process.wait() == 0
    with serve(model["Q4_0"]) as server:
        from_disk = ask(server)
    assert [among_others[0], from_memory[0], from_disk[0]] == [expected] * 3
    assert min(from_memory[1]["cache_n"], from_disk[1]["cache_n"]) >= len(prompt) - 32
    assert from_memory[1]["draft_n_accepted"] > 0


def test_a_tool_is_called_and_its_result_is_used_from_the_cache(model):
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with serve(model["Q8_0"], "--temperature", 0) as server:
        first = server.post("/v1/chat/completions", messages=messages, tools=TOOLS, max_tokens=200)
        messages.append(first["choices"][0]["message"])
        (call,) = messages[1]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "Sleet, 3 degrees"})
        second = server.post("/v1/chat/completions", messages=messages, tools=TOOLS, max_tokens=200)
    assert "sleet" in second["choices"][0]["message"]["content"].lower()
    assert second["timings"]["cache_n"] >= first["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("name", "kind", "written"),
    [
        # This copy of SmolLM3's template, unlike the published one, never shows the tools.
        ("HuggingFaceTB-SmolLM3-3B", "generic", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("ibm-granite-granite-3.3-2B-Instruct", "granite", '<|tool_call|>[{"name": "weather", "arguments": {"city"'),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("meta-llama-Llama-3.2-3B-Instruct", "llama3", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("meta-llama-Llama-3.3-70B-Instruct", "llama3", '{"name": "weather", "parameters": {"city": "Oslo"}}'),
        ("NVIDIA-Nemotron-Nano-v2", "nemotron", '<TOOLCALL>[{"name": "weather", "arguments": {"city": "Oslo"}}]'),
    ],
)
def test_a_publishers_template_has_its_format_and_shows_past_calls(name, kind, written):
    template = Path(os.environ["LLAMA_CPP_SOURCE"]) / f"models/templates/{name}.jinja"
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Sleet"},
    ]
    with serve(ROOT / "tests/fixtures/llama", "--chat-template", template) as server:
        model = server.status()["model"]
        prompt = server.post("/apply-template", messages=messages, tools=TOOLS, enable_thinking=False)["prompt"]
        # Granite's template reads the switch only when there are no tools.
        asked = dict(messages=messages[:1]) if kind == "granite" else dict(messages=messages, tools=TOOLS)
        on, off = (server.post("/apply-template", **asked, enable_thinking=think)["prompt"] for think in [True, False])
    assert model["tool_format"] == kind and (on != off) == (kind != "llama3")
    assert all(text in prompt for text in [written, "Sleet", "A city's weather"]), prompt


def test_granite_streams_its_experts_within_its_memory_and_with_the_same_bits(model, windows):
    if "granite" not in str(model["folder"]):
        pytest.skip("it has no experts")
    found = []
    for flags in [[], ["--max-memory", "1434MiB"]]:
        with serve(model["folder"], "--cache-disk", "off", "--packed-disk", "auto", *flags) as server:
            bodies = [
                dict(prompt=ids, max_tokens=16, temperature=0, logprobs=2) for ids in [sum(windows * 2, []), *windows]
            ]
            found.append([server.post("/v1/completions", **body)["choices"] for body in bodies])
            streaming, peak = server.status()["streaming"], server.peak_memory()
    print(f"a peak of {peak >> 20} MiB, and {streaming}")
    assert found[0] == found[1] and streaming["bytes_read"] > streaming["expert_bytes"] and peak <= 1434 << 20


@pytest.mark.parametrize("division", [["--cpu-moe"], ["--gpu-layers", 4]], ids=["experts", "layers"])
def test_granite_divided_between_a_gpu_and_the_cpu_is_right_and_exact(model, windows, division):
    def ask(server):
        reply = server.post("/v1/completions", prompt=ids + ids[:8], max_tokens=6, temperature=0, logprobs=2)
        return reply["choices"], reply["timings"]["cache_n"]

    if "granite" not in str(model["folder"]):
        pytest.skip("it has no experts")
    ids, flags = windows[0][:64], ["--device", "gpu", "--context", WINDOW, "--cache-disk", "off", *division]
    with serve(model["folder"], *flags, "--draft", "off", "--threads", 1) as server:
        expected, _ = ask(server)
        assert server.status()["offload"]
    with serve(model["folder"], *flags) as server:
        error = (scores_on(server, [ids]) - reference_scores(model["folder"], [ids])).abs().mean()
        found, cached = ask(server)
    print(f"a token is off by {error:.5f}")
    assert error < 0.03 and found == expected and cached >= 32
