"""Write a Qwen3.5 model with random weights, for benchmarks.

    make_hybrid.py OUT.gguf                           the layers of 0.8B and a vocabulary of 512, in BF16
    make_hybrid.py OUT.gguf --model 4b                all of 4B, in Q4_0 or the --type given
    make_hybrid.py OUT.gguf --model a3b [--layers N]  the first layers of 35B-A3B, likewise
    make_hybrid.py OUT_DIR --model 4b --mlx           all of 4B, as a 4-bit MLX pack

None has an MTP head.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import random_quantized
import tiny_configs
import tiny_weights
import to_gguf
from files import Json

FULL_SIZE: Json = {"vocab_size": 248320, "max_position_embeddings": 262144, "linear_num_value_heads": 32}
MODELS: dict[str, Json] = {
    "0.8b": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    },
    "4b": {
        **FULL_SIZE,
        "num_hidden_layers": 32,
        "hidden_size": 2560,
        "intermediate_size": 9216,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    },
    "a3b": {
        **FULL_SIZE,
        "num_hidden_layers": 8,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}


def make_config(model: str, layers: int | None) -> Json:
    layers = layers or MODELS[model]["num_hidden_layers"]
    kinds = ["full_attention" if index % 4 == 3 else "linear_attention" for index in range(layers)]
    text: Json = MODELS[model] | {"num_hidden_layers": layers, "layer_types": kinds}
    family, stem = ("qwen3_5_moe", "Qwen3_5Moe") if "num_experts" in text else ("qwen3_5", "Qwen3_5")
    return tiny_configs.qwen_hybrid(
        family, stem, head_dim=256, linear_num_key_heads=16, mtp_num_hidden_layers=0, **text
    )


def write_floats(config: Json, target: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        tiny_weights.write_checkpoint(folder, config, seed=0)
        to_gguf.convert(folder, target, pre="qwen35")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", type=Path)
    parser.add_argument("--model", choices=MODELS, default="0.8b")
    parser.add_argument("--layers", type=int, help="by default 8 of a3b's 40, and all of the others'")
    parser.add_argument("--mlx", action="store_true", help="write an MLX pack")
    parser.add_argument("--type", choices=random_quantized.BLOCKS, help="the block type of a quantized GGUF")
    args = parser.parse_args()
    if args.mlx and args.model != "4b":
        parser.error("--mlx needs --model 4b")
    if args.type and (args.mlx or args.model == "0.8b"):
        parser.error("--type needs --model 4b or a3b, without --mlx")
    if args.layers is not None and args.layers < 4:
        parser.error("--layers must be at least 4, to reach a layer of attention")
    config = make_config(args.model, args.layers)
    if args.model == "0.8b":
        write_floats(config, args.target)
    elif args.mlx:
        random_quantized.write_mlx(config, args.target)
    else:
        random_quantized.write_gguf(config, args.target, args.type or "Q4_0")


if __name__ == "__main__":
    main()
