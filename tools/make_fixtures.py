"""Write the very small models under tests/fixtures, which let `cargo test` run with nothing but Rust.

    make_fixtures.py OUT_DIR

Expected values come from transformers, mlx-lm and the gguf package.
"""

from __future__ import annotations

import sys
from pathlib import Path

import gguf
import make_tiny as tiny
import numpy as np
import to_gguf

NARROW = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
HYBRID = tiny.qwen_hybrid(
    "qwen3_5",
    "Qwen3_5",
    hidden_size=64,
    intermediate_size=64,
    head_dim=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_hidden_layers=2,
    full_attention_interval=2,
    layer_types=["linear_attention", "full_attention"],
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    mtp_num_hidden_layers=0,
)
HYBRID["vision_config"] |= {"depth": 1, "patch_size": 2}
CASES: dict[str, tuple[tiny.Json, tiny.Pack | None]] = {
    "llama": (tiny.LLAMA | NARROW, None),
    "qwen3": (tiny.QWEN3 | NARROW, None),
    "qwen3_5": (HYBRID, None),
    "qwen3_5-mlx-4bit": (HYBRID, tiny.Pack(4, 32)),
}
BLOCK_TYPES = [
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "Q2_K", "Q3_K",
    "IQ4_NL", "IQ4_XS", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "MXFP4", "NVFP4",
]  # fmt: skip


def write_blocks(target: Path) -> None:
    """Random blocks of each type, each beside the weights that the gguf package decodes from it."""
    rng, out = np.random.default_rng(0), gguf.GGUFWriter(target, "blocks")
    for name in BLOCK_TYPES:
        kind = gguf.GGMLQuantizationType[name]
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        while True:
            blocks = rng.integers(0, 256, (2, 512 // weights * size), dtype=np.uint8)
            if name == "MXFP4":  # Exponents that real weights have.
                blocks[:, ::size] = 100 + blocks[:, ::size] % 41
            if name == "NVFP4":  # Its four scales have no sign, and 0x7F is not a number.
                blocks.reshape(-1, size)[:, :4] %= 0x7F
            with np.errstate(invalid="ignore"):
                decoded = gguf.dequantize(blocks, kind)
            if np.isfinite(decoded).all():
                break
        out.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        out.add_tensor(f"{name}.decoded", decoded)
    to_gguf.finish(out)


def main(out_dir: Path) -> None:
    tiny.quiet_single_thread()
    tiny.CASES.update(CASES)
    for name, (_, pack) in CASES.items():
        folder = tiny.make_case(out_dir, name, seed=0)
        if pack is None:
            to_gguf.convert(folder, out_dir / f"{name}.gguf", pre="qwen35")
    write_blocks(out_dir / "blocks.gguf")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
