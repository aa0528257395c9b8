"""qwen4_exp, which the gguf package does not know yet."""

from __future__ import annotations

from collections.abc import Iterator

import gguf
import torch
from files import Json, Tensors

from gguf_layouts import common, qwen35


def mixer_names(module: str, stem: str) -> dict[str, str]:
    parts = {
        "hc_norm": "norm",
        "input_mix_weight_down": "down",
        "input_mix_weight_up": "up",
        "block_inject_weight": "inject",
    }
    return {f"{module}.{part}": f"{stem}_{short}" for part, short in parts.items()}


OUTER_NAMES = common.OUTER_NAMES | mixer_names("model.hyper_connection_mixer", "output_hc")
LAYER_NAMES = qwen35.LAYER_NAMES | {
    **mixer_names("attn_hyper_connection", "hc_attn"),
    **mixer_names("mlp_hyper_connection", "hc_ffn"),
    **mixer_names("hyper_connection_mixer", "nextn.hc_head"),
    **{f"self_attn.indexer.{part}_proj": f"indexer.{part}_proj" for part in "qk"},
    **{f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"},
    **{f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")},
    **{f"ple.{part}": f"ple_{part}" for part in ("conv1d", "norm_key", "norm_query", "norm_conv")},
}
HASH_CONSTANTS = {
    "layer_multipliers": "layer_multipliers",
    "head_offsets": "ngram_heads_offsets",
    "head_vocab_sizes": "ngram_heads_vocab_sizes",
}


def architecture(_config: Json) -> str:
    return "qwen4exp"


def ngram_tensor(config: Json, stored: Tensors, name: str) -> torch.Tensor:
    (number,) = config["ple_layer_ids"]
    return stored[f"model.language_model.layers.{number - 1}.ple.ple_embedding.{name}"]


def add_settings(out: gguf.GGUFWriter, config: Json, stored: Tensors) -> None:
    qwen35.add_settings(out, config, stored)
    counts = {
        "hyper_connection.count": config["hc_count"],
        "hyper_connection.low_rank": config["hc_lowrank"],
        "attention.indexer.head_count": config["indexer_n_heads"],
        "attention.indexer.key_length": config["indexer_head_dim"],
        "attention.indexer.top_k": config["indexer_budget"],
        "ple.ngram_size": config["ngram_size"],
        "ple.heads_per_ngram": config["heads_per_ngram"],
        "ple.conv_kernel": config["ple_conv_kernel_size"],
        "ple.eos_token_id": config["eos_token_id"],
        "ple.image_token_id": config["image_token_id"],
        "embedding_length_per_layer_input": ngram_tensor(config, stored, "ngram_embedding.shard_0.weight").shape[1],
    }
    for key, count in counts.items():
        out.add_uint32(f"{out.arch}.{key}", count)
    ratios = [0 if recurrent else config["indexer_compress_ratio"] for recurrent in qwen35.recurrent_blocks(config)]
    out.add_array(f"{out.arch}.attention.compress_ratios", ratios)
    out.add_array(f"{out.arch}.ple.layers", [number - 1 for number in config["ple_layer_ids"]])
    for key, name in HASH_CONSTANTS.items():
        values = ngram_tensor(config, stored, name).tolist()
        out.add_key_value(f"{out.arch}.ple.{key}", values, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)


def tensors(config: Json, stored: Tensors) -> Iterator[tuple[str, torch.Tensor]]:
    shards = [f"ngram_embedding.shard_{index}.weight" for index in range(config["split_ngram_parts"])]
    yield "per_layer_token_embd.weight", torch.cat([ngram_tensor(config, stored, shard) for shard in shards])
    rest = {name: tensor for name, tensor in stored.items() if ".ple_embedding." not in name}
    if "mtp.fc_hidden.weight" in rest:  # The sum of two projections is one projection of the joined inputs.
        rest["mtp.fc.weight"] = torch.cat([rest.pop(f"mtp.fc_{part}.weight") for part in ("embedding", "hidden")], 1)
    for name, tensor in qwen35.text_tensors(config, rest):
        parts = {name: tensor.squeeze(1) if "ple.conv1d" in name else tensor}
        if "index_qk" in name:
            keys = config["indexer_head_dim"]
            parts = {name.replace("index_qk", "q"): tensor[:-keys], name.replace("index_qk", "k"): tensor[-keys:]}
        for part, rows in parts.items():
            yield common.renamed(part, OUTER_NAMES, LAYER_NAMES), rows
