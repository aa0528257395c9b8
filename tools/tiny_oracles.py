"""What transformers and mlx-lm compute from a tiny checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import heads
import mlx.core as mx
import numpy as np
import torch
from files import Json
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model
from numpy.typing import NDArray
from tiny_configs import Pack
from tiny_text import make_prompt
from tiny_weights import PACK_MTP_PREFIX, mlx_mtp_head, model_class, quantize_mtp_head, read_mlx_tensors

Logits = NDArray[np.float32]
GREEDY_TOKENS = 32
MIN_DISTINCT_GREEDY = 16
MIN_GREEDY_MARGIN = 0.01
PROMPT_ATTEMPTS = 40


class Oracle(Protocol):
    @property
    def packages(self) -> tuple[str, ...]: ...
    def logits(self, ids: list[int]) -> Logits: ...
    def greedy_logits(self, ids: list[int]) -> Logits: ...
    def mtp_logits(self, ids: list[int]) -> Logits | None: ...


def greedy_rows(logits: Callable[[list[int]], Logits], ids: list[int]) -> Logits:
    ids, rows = list(ids), []
    for _ in range(GREEDY_TOKENS):
        rows.append(logits(ids)[-1])
        ids.append(int(rows[-1].argmax()))
    return np.stack(rows)


class TransformersOracle:
    """A bf16 folder, widened to float32 and run by transformers."""

    packages = ("transformers", "torch")

    def __init__(self, folder: Path, config: Json) -> None:
        self.model, report = model_class(config).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if any(report.values()):
            raise RuntimeError(f"{folder} does not match its architecture: {report}")
        self.head = heads.load(self.model) if heads.has_head(config) else None

    def logits(self, ids: list[int]) -> Logits:
        return self.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()

    def greedy_logits(self, ids: list[int]) -> Logits:
        return greedy_rows(self.logits, ids)

    def mtp_logits(self, ids: list[int]) -> Logits | None:
        return self.head.run(self.head.target_states(ids)[:, :-1], ids[1:])[0].numpy() if self.head else None


class MlxOracle:
    """An MLX pack with its scales, biases and other floats widened to float32."""

    packages = ("mlx-lm", "mlx-vlm", "mlx")

    def __init__(self, folder: Path, config: Json, pack: Pack) -> None:
        self.model, _ = load_model(folder)
        self.model.set_dtype(mx.float32)
        self.has_mtp = pack.keep_mtp
        if pack.keep_mtp:
            self.head = mlx_mtp_head(config)
            quantize_mtp_head(self.head, pack)
            stored = read_mlx_tensors(folder, PACK_MTP_PREFIX).items()
            self.head.load_weights([(n.removeprefix(PACK_MTP_PREFIX), t) for n, t in stored])
            self.head.set_dtype(mx.float32)

    def logits(self, ids: list[int]) -> Logits:
        return np.array(self.model(mx.array([ids]))[0])

    def greedy_logits(self, ids: list[int]) -> Logits:
        cache, rows = make_prompt_cache(self.model), []
        for _ in range(GREEDY_TOKENS):
            rows.append(np.array(self.model(mx.array([ids]), cache=cache)[0, -1]))
            ids = [int(rows[-1].argmax())]
        return np.stack(rows)

    def mtp_logits(self, ids: list[int]) -> Logits | None:
        if not self.has_mtp:
            return None
        tokens = mx.array([ids])
        hidden = self.model.language_model.model(tokens)[:, :-1]
        visible = mx.ones_like(tokens[:, 1:])
        return np.array(self.head.training_logits(tokens[:, 1:], hidden, visible, self.model)[0])


def log_softmax(logits: Logits) -> NDArray[np.float64]:
    return torch.from_numpy(logits).double().log_softmax(-1).numpy()


def best_tokens(logits: Logits, prefix: str) -> Json:
    ranked = np.sort(log_softmax(logits), axis=-1)
    return {
        f"{prefix}_ids": logits.argmax(-1).tolist(),
        f"{prefix}_logprobs": ranked[:, -1].round(6).tolist(),
        f"{prefix}_margins": (ranked[:, -1] - ranked[:, -2]).round(6).tolist(),
    }


def teacher_forced(logits: Logits, targets: list[int]) -> Json:
    chosen = log_softmax(logits)[np.arange(len(targets)), targets]
    return {"next_logprobs": chosen.round(6).tolist()} | best_tokens(logits, "top1")


def reference_outputs(folder: Path, oracle: Oracle, seed: int) -> Json:
    """Use the first prompt whose continuation neither loops nor hangs on a near-tie."""
    for attempt in range(PROMPT_ATTEMPTS):
        prompt = make_prompt(folder, seed + attempt)
        ids = prompt["prompt_ids"]
        greedy = best_tokens(oracle.greedy_logits(ids), "greedy")
        varied = len(set(greedy["greedy_ids"])) >= MIN_DISTINCT_GREEDY
        if varied and min(greedy["greedy_margins"]) >= MIN_GREEDY_MARGIN:
            outputs = prompt | teacher_forced(oracle.logits(ids), ids[1:]) | greedy
            if (drafted := oracle.mtp_logits(ids)) is not None:
                outputs["mtp"] = teacher_forced(drafted, ids[2:])
            return outputs
    raise RuntimeError(f"no usable prompt for {folder.name}; try another seed")
