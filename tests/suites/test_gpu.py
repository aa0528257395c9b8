"""Real weights on the GPU executor. `.ci/run` gives it software Vulkan."""

import json
import os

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


@pytest.mark.slow
def test_the_report_passes_and_its_tuning_is_used_and_changes_no_bit(tmp_path):
    def report(stage, *flags):
        command = [DEWAR, "bench", "--suite", "gpu", "--stage", stage, "--report", file, "--rounds", 1, "--json"]
        return [json.loads(line) for line in run(*command, *flags, env=environment).stdout.splitlines()]

    def check(action):
        model = ["--model", ROOT / "tests/fixtures/qwen3_5_moe-mlx-mixed", "--device", "gpu"]
        prompts = ["--prompts", tmp_path / "prompts.json"] if action == "record" else []
        run(DEWAR, "check", action, tmp_path / "bundle.json", *model, *prompts, env=environment)

    file, environment = tmp_path / "report.jsonl", os.environ | {"DEWAR_HOME": str(tmp_path / "home")}
    (tmp_path / "prompts.json").write_text(json.dumps([{"prompt": "one two three " * 20, "max_tokens": 8}]))
    check("record")
    parity, tuning = report("parity"), report("tuning")
    assert sum("check" in line for line in parity) >= 22
    assert len({line["hash"] for line in tuning if "hash" in line}) == 1

    # Timing may well keep the defaults, so each knob is also turned by hand.
    [stored] = (tmp_path / "home/calibration").glob("tuning-*.json")
    turned = {line["item"]: line["value"] for line in tuning if "value" in line}
    stored.write_text(json.dumps(json.loads(stored.read_text()) | turned))
    check("compare")
    speed = report("speed", "--peer", os.environ["LLAMA_CPP_BIN"])
    assert speed[0]["tuning"] == turned
    races = [line for line in speed if "phase" in line]
    assert [line["cpu_moe"] for line in races] == [0] * 18 + [4] * 3 + [2] * 3
    assert all(line["speeds"][0] > 0 and line["peer_best_speeds"][0] > 0 for line in races)
    assert any(kernel["seconds"] > 0 for line in speed for kernel in line.get("profile", []))
    assert [json.loads(line) for line in file.read_text().splitlines()] == parity + tuning + speed
    assert [path.name for path in (tmp_path / "home").glob("bench-*")] == []
