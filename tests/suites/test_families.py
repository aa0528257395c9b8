"""Tiny random checkpoints in the published layouts, against transformers, mlx-lm and llama.cpp."""

import json
import socket

import numpy as np
import pytest
from conftest import ROOT, generated, llama_cpp, run, serve, started, tool

GGUF_CASES = [
    "llama",
    "smollm3",
    "granite",
    "granitemoe",
    "qwen3",
    "qwen3_5",
    "qwen3_5_moe",
    "qwen4_exp",
    "nemotron_h",
    "nemotron_h_moe",
    "flint",
]
PACKS = [
    "qwen3_5-mlx-4bit-g64",
    "qwen3_5-mlx-8bit-g128",
    "qwen3_5-mlx-8bit-g128-mtp",
    "qwen3_5-mlx-mixed-3-5-6",
    "qwen3_5_moe-mlx-4bit-g64",
    "nemotron_h-mlx-4bit-g64",
    "nemotron_h_moe-mlx-4bit-g64",
]
CASES = [*GGUF_CASES, *PACKS]


@pytest.fixture(scope="module", params=[0, pytest.param(1, marks=pytest.mark.slow)], ids="seed{}".format)
def tiny(request):
    def write(folder):
        tool("make_tiny.py", folder, "--seed", request.param)
        assert {path.name for path in folder.iterdir()} == set(CASES)
        for case in GGUF_CASES:
            tool("to_gguf.py", folder / case, folder / f"{case}.gguf", "--pre", "qwen35")

    return generated(f"tiny-{request.param}", write)


def expected(tiny, name):
    return json.loads((tiny / name.removesuffix(".gguf") / "expected.json").read_text())


def answer(model, want, device):
    """The errors of the prompt's log-probabilities, those of the reply's, and the reply."""
    with serve(model, "--device", device) as server:
        assert server.post("/tokenize", content=want["prompt"])["tokens"] == want["prompt_ids"]
        options = dict(echo=True, logprobs=1, temperature=0, ignore_eos=True, return_token_ids=True)
        (choice,) = server.post("/v1/completions", prompt=want["prompt_ids"], max_tokens=32, **options)["choices"]
    errors = np.abs(
        np.subtract(choice["logprobs"]["token_logprobs"][1:], want["next_logprobs"] + want["greedy_logprobs"])
    )
    return errors[:-32], errors[-32:], choice["token_ids"]


@pytest.mark.parametrize("name", CASES + [f"{case}.gguf" for case in GGUF_CASES])
def test_both_executors_agree_with_the_outside_reference(tiny, name):
    want = expected(tiny, name)
    prompt_errors, reply_errors, tokens = answer(tiny / name, want, "reference")
    worst = max(prompt_errors.max(), reply_errors.max())
    assert tokens == want["greedy_ids"]
    assert worst < 2e-3
    median = np.median(answer(tiny / name, want, "cpu")[0])
    print(f"{name}: reference is within {worst:.1e}, and cpu's median error is {median:.1e}")
    assert median < (0.35 if name in PACKS else 0.1)


@pytest.mark.parametrize("name", CASES)
def test_the_gpu_meets_the_bounds_of_the_cpu(tiny, name):
    median = np.median(answer(tiny / name, expected(tiny, name), "gpu")[0])
    print(f"{name}: gpu's median error is {median:.1e}")
    assert median < (0.35 if name in PACKS else 0.1)


def test_a_split_shares_no_cache_entry_with_the_gpu_alone_and_its_calibration_is_kept(tiny, home):
    def reused(split):
        with serve(tiny / "llama", "--device", "gpu", "--ffn-split", split, "--threads", 1) as server:
            reply = server.post("/v1/completions", prompt=[*range(300)] * 2, max_tokens=1)
            server.process.terminate()
            server.process.wait()
        return reply["timings"]["cache_n"] > 500

    assert [reused(split) for split in ["off", 0.5, 0.5, "off"]] == [False, False, True, True]
    before = set(home.glob("calibration/*.json"))
    reused("auto")
    (kept,) = set(home.glob("calibration/*.json")) - before
    kept.write_text('{"version": 1, "units": 2, "minimum_rows": 96, "seconds_alone": [1, 2]}')
    with serve(tiny / "llama", "--device", "gpu", "--ffn-split", "auto", "--threads", 1) as server:
        assert [server.status()["ffn_split"][name] for name in ["share", "minimum_rows"]] == [2 / 6, 96]


# conda-forge's llama.cpp knows neither of those left out.
@pytest.mark.parametrize("case", [case for case in GGUF_CASES if case not in ("qwen4_exp", "flint")])
def test_llama_cpp_reads_the_gguf_fixtures_the_same_way(case, tmp_path):
    """So the converter and Dewar cannot share a mistake about the format."""
    fixtures = ROOT / "tests" / "fixtures"
    want, widened = expected(fixtures, case), tmp_path / "f32.gguf"
    file = fixtures / f"{case}.gguf"
    if case == "nemotron_h_moe":  # Nor does it know this head, and it refuses a file that has one.
        file = tmp_path / "headless.gguf"
        tool("to_gguf.py", fixtures / case, file, "--pre", "qwen35", "--no-mtp")
    run(llama_cpp("llama-quantize"), file, widened, "F32")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama_cpp("llama-server"), "-m", widened, "--host", "127.0.0.1", "--port", port, "-c", 512, "-np", 1]
    with started([*command, "-ctk", "f32", "-ctv", "f32", "-fa", "off"], "listening on") as server:
        # Its server refuses replies that are not UTF-8, so only the next token is compared, where that is ASCII.
        ends = [end for end in range(40, len(want["prompt_ids"])) if want["top1_ids"][end - 1] < 94]
        assert len(ends) >= 3
        for end in ends:
            reply = server.post("/completion", prompt=want["prompt_ids"][:end], n_predict=1, n_probs=1, temperature=0)
            (best,) = reply["completion_probabilities"]
            assert best["logprob"] == pytest.approx(want["top1_logprobs"][end - 1], abs=0.02)
