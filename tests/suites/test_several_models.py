"""Three real models in the memory of two."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import serve

pytestmark = pytest.mark.slow

KINDS, MOST_MIB = ["Q8_0", "Q4_0", "Q4_K_M"], 420


def test_they_take_turns_within_the_limit_and_answer_as_each_does_alone(smol):
    def ask(server, turn):
        body = {"model": smol[KINDS[turn % 3]].stem, "prompt": f"Story {turn % 7}:", "seed": turn, "logprobs": 1}
        return server.post("/v1/completions", max_tokens=8, **body)["choices"]

    others = [part for kind in KINDS[1:] for part in ["--model", smol[kind]]]
    with serve(smol[KINDS[0]], *others, "--context", 1024, "--max-memory", f"{MOST_MIB}MiB") as server:
        with ThreadPoolExecutor(4) as pool:
            shared = list(pool.map(lambda turn: ask(server, turn), range(200)))
        models, peak = server.status()["models"], server.peak_memory()
    print(f"{sum(model['loads'] for model in models)} loads, and a peak of {peak >> 20} MiB")
    assert sorted(model["state"] for model in models) == ["loaded", "loaded", "unloaded"] and peak <= MOST_MIB << 20
    with contextlib.ExitStack() as stack:
        alone = [stack.enter_context(serve(smol[kind])) for kind in KINDS]
        assert shared == [ask(alone[turn % 3], turn) for turn in range(200)]
