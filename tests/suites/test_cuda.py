"""The program on the stand-in for NVIDIA's driver, in `tests/cuda`. Software Vulkan is there beside it."""

import json
import os
import re
import subprocess
import urllib.error
import urllib.request

import pytest
from conftest import BUILD, DEWAR, ROOT, refusal, run, serve, until

FIXTURES = ROOT / "tests/fixtures"
REQUEST = dict(prompt="one two three " * 12, max_tokens=12, temperature=0, logprobs=1)


@pytest.fixture(scope="module")
def library():
    run(ROOT / ".ci/cuda", "stand-in")
    return os.environ["DEWAR_TEST_CUDA"]


@pytest.fixture(autouse=True)
def stand_in(library, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", library)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def auto_takes_it(monkeypatch, tmp_path):
    """It has multiprocessors, and has won its race."""
    monkeypatch.setenv("DEWAR_HOME", str(tmp_path / "home"))
    run(DEWAR, "bench", "--suite", "gpu", "--stage", "tuning", "--item", "race", cwd=tmp_path)
    [race] = (tmp_path / "home/calibration").glob("race-*.json")
    race.write_text(json.dumps(json.loads(race.read_text()) | {"prefill": 9, "decode": 9}))
    monkeypatch.setenv("STAND_IN_SMS", "1")


def doctor(model, *flags):
    command = [DEWAR, "doctor", "--model", FIXTURES / model, "--device", "gpu", *flags]
    return subprocess.run(command, capture_output=True, text=True)


def answer(server):
    return server.post("/v1/completions", **REQUEST)["choices"][0]


def test_it_is_preferred_decodes_from_graphs_and_no_cache_or_draft_changes_a_bit(monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_LOG", str(tmp_path / "launches"))
    model, flags = FIXTURES / "qwen3_5_moe-mlx-mixed", ["--device", "gpu", "--language-only"]
    with serve(model, *flags, "--draft", "off") as server:
        assert "on CUDA" in server.status()["device"]["kernels"]
        (tmp_path / "launches").unlink()
        first = answer(server)
        launches = (tmp_path / "launches").read_text().split()
        assert launches.count("graph") >= 8 and "one_row" in launches
        assert answer(server) == first
    with serve(model, *flags) as server:
        assert answer(server) == first


@pytest.mark.parametrize(
    "model, flags, why",
    [("llama-exl3", [], "EXL3 weights run on Vulkan"), ("llama", ["--kv-cache", "f16"], "f16 KV cache runs on Vulkan")],
)
def test_what_it_does_not_run_goes_to_vulkan_or_is_refused(model, flags, why):
    moved, refused = doctor(model, *flags), doctor(model, *flags, "--gpu-method", "cuda")
    assert moved.returncode == 0 and "Device    gpu (llvmpipe" in moved.stdout and why in moved.stderr
    assert refused.returncode == 1 and why in refused.stderr


@pytest.mark.parametrize(
    "name, value, cure",
    [("STAND_IN_DRIVER", "11080", "version 525"), ("STAND_IN_CAPABILITY", "7", "older than Ampere")],
)
def test_an_old_driver_or_card_is_named_and_left_to_vulkan(monkeypatch, name, value, cure):
    monkeypatch.setenv(name, value)
    found = doctor("llama")
    assert "Device    gpu (llvmpipe" in found.stdout and cure in found.stderr


def test_a_lost_device_fails_the_request_and_the_server_is_no_longer_ready(monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_LOSS_FILE", str(tmp_path / "lost"))
    with serve(FIXTURES / "llama", "--device", "gpu") as server:
        answer(server)
        (tmp_path / "lost").touch()
        status, error = refusal(server, "/v1/completions", **REQUEST)
        assert status >= 500 and "CUDA_ERROR_LAUNCH_FAILED" in error["message"]
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(f"{server.url}/ready")


def test_under_auto_the_cpu_takes_over_after_a_loss_and_when_memory_runs_out(auto_takes_it, monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_LOSS_FILE", str(tmp_path / "lost"))
    with serve(FIXTURES / "llama") as server:
        assert server.status()["device"]["name"] == "gpu"
        (tmp_path / "lost").touch()
        assert refusal(server, "/v1/completions", **REQUEST)[0] >= 500
        after_loss = answer(server)
        until(lambda: server.status()["device"]["name"] == "cpu")
    (tmp_path / "lost").unlink()

    # This is enough for the check at the start, and not for the model.
    monkeypatch.setenv("STAND_IN_FREE_MEMORY", str(2 << 20))
    with serve(FIXTURES / "llama") as server:
        assert server.status()["device"]["name"] == "cpu" and answer(server) == after_loss
    command = [DEWAR, "run", "--model", FIXTURES / "llama", "--device", "gpu", "Hi"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "out of memory" in failed.stderr and "Stand-in" not in failed.stderr


def test_cards_and_the_cpu_share_a_model_and_each_division_has_a_cache_of_its_own(monkeypatch, tmp_path):
    def served(*more):
        with serve(model, *flags, *more) as server:
            reply = server.post("/v1/completions", **REQUEST | dict(prompt=list(range(1, 300)) * 2, max_tokens=4))
            status = server.status()
            server.process.terminate()
            server.process.wait()
        return status["offload"], reply["timings"]["cache_n"] > 0, reply["choices"][0]["logprobs"]

    monkeypatch.setenv("DEWAR_HOME", str(tmp_path / "home"))
    model, flags = FIXTURES / "qwen3_5_moe-mlx-mixed", ["--device", "gpu", "--language-only", "--context", "640"]
    division = dict(cpu_layers=1, cpu_moe_layers=2, gpu_layers=[1])
    first, again = (served("--cpu-moe", "--gpu-layers", "1") for _ in range(2))
    assert (first[:2], again) == ((division, False), (division, True, first[2]))

    # The driver's margin is 256 MiB.
    monkeypatch.setenv("STAND_IN_MEMORY", str(257 << 20))
    refused = doctor(model.name, *flags[2:], "--gpu-layers", "all", "--cpu-moe", "0")
    needed = int(re.search(r"needs (\d+) MiB .* the GPU can hold 1 MiB", refused.stderr)[1])
    monkeypatch.setenv("STAND_IN_MEMORY", str((256 + needed - 2) << 20))
    assert re.search(r"Layout    Stand-in on CUDA: \d layers?.*\n +cpu: ", doctor(model.name, *flags[2:]).stdout)
    monkeypatch.setenv("STAND_IN_CARDS", "2")
    offload, is_cached, logprobs = served()
    assert (offload["cpu_layers"], offload["cpu_moe_layers"], len(offload["gpu_layers"]), is_cached) == (0, 0, 2, False)
    monkeypatch.delenv("STAND_IN_MEMORY")
    assert served() == (None, False, logprobs)


@pytest.mark.slow
def test_real_weights_are_close_to_the_reference(smol, prose):
    found = json.loads(run(BUILD / "examples/fidelity", "gpu", smol["Q4_0"], prose, 1, 128).stdout)
    print(found)
    assert "split" not in found and found["alone"]["kl_divergence"] < 5e-3


@pytest.mark.slow
def test_the_report_passes(tmp_path):
    command = [DEWAR, "bench", "--suite", "gpu", "--report", tmp_path / "report.jsonl", "--rounds", 1, "--json"]
    output = run(*command, env=os.environ | {"DEWAR_HOME": str(tmp_path / "home")}).stdout
    lines = [json.loads(line) for line in output.splitlines()]
    assert "on CUDA" in lines[0]["gpu"] and sum("check" in line for line in lines) >= 22
    assert len({line["hash"] for line in lines if "hash" in line}) == 1
    assert any(kernel["seconds"] > 0 for line in lines for kernel in line.get("profile", []))
