"""Write a GGUF file with the layers of Qwen3.5-0.8B, random weights and a vocabulary of 512, for benchmarks.

make_hybrid.py OUT.gguf
"""

from __future__ import annotations

import sys
import tempfile
from pathlib import Path

import make_tiny as tiny
import to_gguf

CONFIG = tiny.qwen_hybrid(
    "qwen3_5",
    "Qwen3_5",
    hidden_size=1024,
    intermediate_size=3584,
    head_dim=256,
    num_attention_heads=8,
    num_key_value_heads=2,
    num_hidden_layers=24,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 6,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    max_position_embeddings=32768,
    mtp_num_hidden_layers=0,
    tie_word_embeddings=True,
)


def main(target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        tiny.write_checkpoint(folder, CONFIG, seed=0)
        to_gguf.convert(folder, target, pre="qwen35")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
