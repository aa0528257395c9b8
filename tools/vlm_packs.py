"""MLX packs of the families that mlx-lm lacks. mlx-vlm quantizes them and is their reference."""

from __future__ import annotations

import contextlib
import io
import shutil
from pathlib import Path

import mlx.core as mx
import numpy as np
import tiny_oracles
from files import Json, read_json, write_json
from mlx.utils import tree_flatten
from mlx_vlm.convert import convert
from mlx_vlm.quant_utils import quantize_model
from mlx_vlm.utils import load_model


class VlmOracle:
    """A pack with its scales, biases and other floats widened to float32."""

    packages = ("mlx-vlm", "mlx")

    def __init__(self, folder: Path) -> None:
        self.model = load_model(folder)
        self.model.set_dtype(mx.float32)

    def logits(self, ids: list[int]) -> tiny_oracles.Logits:
        return np.array(self.model(mx.array([ids]), None).logits[0])

    def greedy_logits(self, ids: list[int]) -> tiny_oracles.Logits:
        return tiny_oracles.greedy_rows(self.logits, ids)

    def mtp_logits(self, ids: list[int]) -> None:
        return None


def as_converted(source: Path, folder: Path) -> None:
    """What `mlx_vlm.convert -q` writes."""
    with contextlib.redirect_stdout(io.StringIO()):
        convert(str(source), str(folder), quantize=True)
    (folder / "README.md").unlink()


def as_flint_int4(source: Path, folder: Path) -> None:
    """The layout of Flint's own export: packed weights typed as bytes, float routers and no index."""

    def recipe(path: str, _module: object) -> bool | Json:
        return {"bits": 8, "group_size": 64} if path.endswith("embed_tokens") else not path.endswith("mlp.gate")

    with contextlib.redirect_stdout(io.StringIO()):
        model, _ = quantize_model(load_model(source), {}, 64, 4, quant_predicate=recipe)
    tensors = {
        name: tensor.view(mx.uint8) if tensor.dtype == mx.uint32 else tensor
        for name, tensor in tree_flatten(model.language_model.parameters())
        if not name.endswith("expert_bias")
    }
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    mx.save_safetensors(str(folder / "model-00000.safetensors"), tensors, metadata={"format": "mlx"})
    config = read_json(source / "config.json")
    config["scoring_func"] = config.pop("router_score_function")
    config["quantization"] = {"bits": 4, "group_size": 64}
    config["mlx_export"] = {"bits": 4, "routed_expert_bits": 4, "embedding_bits": 8}
    write_json(folder / "config.json", config)
