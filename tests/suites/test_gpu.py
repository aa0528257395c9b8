"""Real weights on the GPU executor. `.ci/run` gives it software Vulkan."""

import json

import pytest
from conftest import BUILD, DEWAR, ROOT, run, serve

FIELDS = {"state", "share", "minimum_rows", "reason", "split_commands", "evaluations", "ane_ms", "reruns"}


def test_auto_leaves_a_software_renderer_alone(smol):
    with serve(smol["Q4_0"]) as server:
        found = server.status()
    assert found["device"]["name"] == "cpu" or "llvmpipe" not in found["device"]["kernels"]
    assert found["ffn_split"]["state"] == "off"


def test_the_benchmark_counts_a_tokens_dispatches_and_bytes():
    flags = ["--device", "gpu", "--prompt-tokens", 20, "--decode-tokens", 4, "--rounds", 1, "--json"]
    report = json.loads(run(DEWAR, "bench", "--model", ROOT / "tests/fixtures/llama", *flags).stdout)
    # Two layers each need a projection, attention, another projection and two steps of an MLP. Then comes the head.
    assert report["gpu"]["least_dispatches"] == 11 < report["gpu"]["dispatches"] < 30
    assert report["decode_bytes"] <= report["gpu"]["bytes_read"] < 1.1 * report["decode_bytes"]
    assert report["decode"]["tokens_per_second"] > 0 and report["decode"]["share_of_limit"] is None


def test_it_answers_sensibly_and_splits_only_a_long_prompt(smol):
    def ask(text):
        reply = server.post("/v1/chat/completions", messages=[{"role": "user", "content": text}], **options)
        return reply["choices"][0]["message"]["content"]

    options = dict(temperature=0, max_tokens=10)
    with serve(smol["Q8_0"], "--device", "gpu", "--ffn-split", 0.5, "--draft", "off") as server:
        assert "Paris" in ask("What is the capital of France?")
        found = server.status()
        assert found["device"]["name"] == "gpu" and set(found["ffn_split"]) == FIELDS
        assert [found["ffn_split"][name] for name in ["state", "share", "split_commands"]] == ["split", 0.5, 0]
        reply = server.post("/v1/completions", prompt="one two three four " * 16 + "one two", **options)
        assert reply["choices"][0]["text"].startswith(" three four")
        split = server.status()["ffn_split"]
        assert (split["state"], split["split_commands"], split["evaluations"], split["reruns"]) == ("split", 1, 29, 0)


@pytest.mark.slow
def test_it_is_close_to_the_reference_with_and_without_the_split(smol, prose):
    found = json.loads(run(BUILD / "examples/fidelity", "gpu", smol["Q4_0"], prose, 1, 128).stdout)
    print(found)
    assert found["alone"] != found["split"]
    assert found["alone"]["kl_divergence"] < 5e-3
    assert found["split"]["kl_divergence"] < 1e-2
