"""Real weights: SmolLM2, from its folder and from each GGUF type."""

import json
import re
from pathlib import Path

import openai
import pytest
import tokenizers
from conftest import BUILD, DEWAR, GGUF_TYPES, llama_cpp, run, serve

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(
    ("kind", "quant"), [(kind, "none") for kind in ["folder", *GGUF_TYPES]] + [("folder", "8bit"), ("folder", "4bit")]
)
def test_it_answers_sensibly(smol, kind, quant):
    flags = ["--model", smol[kind], "--quant", quant, "--temperature", 0, "--max-tokens", 30]
    assert "Paris" in run(DEWAR, "run", *flags, QUESTION[0]["content"]).stdout


@pytest.mark.parametrize("kind", ["folder", "Q4_0"])
def test_token_ids_equal_the_tokenizers_package(smol, kind):
    reference = tokenizers.Tokenizer.from_file(str(smol["folder"] / "tokenizer.json"))
    texts = [
        Path(json.decoder.__file__).read_text(),
        "fn main() {\r\n\tlet x = 0x1F_u32 + 1234567;   // it's   fine\r\n}\n\n\n  ",
        "灯台守は毎朝天気を記録した。등대지기는 날씨를 적었다。灯塔看守人 １２３ ½",
        "🦀👩‍👩‍👧‍👦🇯🇵 ❤️ e\u0301 é \u00a0\u200b\x00",
        "<|im_start|>user\nhi<|im_end|> <|endoftext|>",
        "",
    ]
    with serve(smol[kind]) as server:
        for text in texts:
            assert server.post("/tokenize", content=text)["tokens"] == reference.encode(text).ids


def test_the_openai_client_works(smol):
    with serve(smol["Q8_0"]) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", _strict_response_validation=True)
        ask = dict(model=client.models.list().data[0].id, messages=QUESTION, temperature=0, max_tokens=200)
        (whole,) = client.chat.completions.create(**ask, logprobs=True, top_logprobs=2).choices
        assert "Paris" in whole.message.content and whole.finish_reason == "stop"
        spelled = b"".join(bytes(token.bytes) for token in whole.logprobs.content)
        assert spelled.decode() == whole.message.content + "<|im_end|>"

        copying = dict(model="any", prompt="灯台🦀" * 8, temperature=0, max_tokens=21)
        assert "灯台🦀" in client.completions.create(**copying).choices[0].text
        client = client.copy(_extra_kwargs={"_strict_response_validation": False})
        pieces = [chunk.choices[0].text for chunk in client.completions.create(**copying, stream=True)]
        assert "灯台🦀" in "".join(pieces) and "\ufffd" not in "".join(pieces)
        chunks = client.chat.completions.create(**ask, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content
        with pytest.raises(openai.BadRequestError, match="temperature"):
            client.chat.completions.create(**ask | {"temperature": -1})


@pytest.mark.slow
@pytest.mark.parametrize(("windows", "size"), [(3, 512), (1, 2048)])
@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_0", "Q4_K_M"])
def test_cpu_is_close_to_the_reference_and_as_good_as_llama_cpp(smol, kind, windows, size, prose):
    found = json.loads(run(BUILD / "examples/fidelity", "cpu", smol[kind], prose, windows, size).stdout)
    peer = run(llama_cpp("llama-perplexity"), "-m", smol[kind], "-f", prose, "-c", size, "--chunks", windows, "-t", 2)
    peer_perplexity = float(re.search(r"Final estimate: PPL = ([\d.]+)", peer.stdout + peer.stderr)[1])
    print(f"{kind} at {size}: {found}, llama.cpp's perplexity {peer_perplexity}")
    for cache in ["8bit", "f16"]:
        assert found[cache]["kl_divergence"] < 5e-3
        assert found[cache]["perplexity"] < 1.01 * peer_perplexity
    assert found["8bit"]["kl_divergence"] - found["f16"]["kl_divergence"] < 1e-3
    assert found["same_bits_with_other_threads_and_chunks"]


@pytest.mark.parametrize("kind", ["folder", "Q4_0", "Q4_K_M"])
def test_resident_memory_is_little_more_than_the_file(smol, kind):
    config = json.loads((smol["folder"] / "config.json").read_text())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    kv_bytes = 1024 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim * 4
    file = smol[kind] / "model.safetensors" if kind == "folder" else smol[kind]
    with serve(smol[kind]) as server:
        server.post("/v1/completions", prompt=list(range(1000)), max_tokens=24, ignore_eos=True)
        peak = int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{server.process.pid}/status").read_text())[1]) * 1024
    print(f"{kind}: peak {peak / 1e6:.0f} MB, file {file.stat().st_size / 1e6:.0f} MB, KV {kv_bytes / 1e6:.0f} MB")
    assert peak < 1.15 * file.stat().st_size + kv_bytes + 150e6
