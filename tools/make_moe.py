"""Write the first layers of a published mixture of experts as GGUF, with random weights, for benchmarks.

    make_moe.py gemma-4-26b|gpt-oss-20b|qwen3-coder-30b|glm-4.7-flash OUT.gguf

The vocabulary is cut in the same proportion as the layers, so that the output head keeps its share of the work.
gpt-oss has MXFP4 experts and Q8_0 elsewhere, as published. The others are Q4_0, with the head in Q6_K.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import random_quantized
import torch
from files import Json, Tensors

Shapes = dict[str, tuple[int, ...]]


@dataclass
class Outline:
    architecture: str
    layers: list[Shapes]
    all_layers: int
    vocabulary: int
    settings: Json
    is_tied: bool = False


def mlp(hidden: int, width: int, suffix: str = "", count: tuple[int, ...] = ()) -> Shapes:
    inward = (*count, width, hidden)
    return {f"ffn_gate{suffix}": inward, f"ffn_up{suffix}": inward, f"ffn_down{suffix}": (*count, hidden, width)}


def experts(hidden: int, width: int, count: int) -> Shapes:
    return {"ffn_gate_inp": (count, hidden)} | mlp(hidden, width, "_exps", (count,))


def attention(hidden: int, heads: int, kv_heads: int, head: int) -> Shapes:
    keys = (kv_heads * head, hidden)
    return {"attn_q": (heads * head, hidden), "attn_k": keys, "attn_v": keys, "attn_output": (hidden, heads * head)}


def norms(width: int, names: str) -> Shapes:
    return dict.fromkeys(names.split(), (width,))


def settings(hidden: int, heads: int, kv_heads: int | list[int], head: int, routing: tuple[int, int, int]) -> Json:
    return {
        "context_length": 131072,
        "embedding_length": hidden,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    } | dict(zip(["expert_count", "expert_used_count", "expert_feed_forward_length"], routing, strict=True))


def gemma() -> Outline:
    def layer(kv_heads: int, head: int) -> Shapes:
        shapes = attention(2816, 16, kv_heads, head) | mlp(2816, 2112) | norms(head, "attn_q_norm attn_k_norm")
        shapes |= norms(2816, "attn_norm post_attention_norm ffn_norm pre_ffw_norm_2 ffn_gate_inp.scale")
        shapes |= norms(2816, "post_ffw_norm post_ffw_norm_1 post_ffw_norm_2")
        shapes |= {"ffn_gate_up_exps": (128, 2 * 704, 2816), "ffn_down_exps": (128, 2816, 704)}
        return shapes | {"ffn_gate_inp": (128, 2816), "ffn_down_exps.scale": (128,), "layer_output_scale": (1,)}

    full = {name: shape for name, shape in layer(2, 512).items() if name != "attn_v"}
    own = {
        "feed_forward_length": 2112,
        "final_logit_softcapping": 30.0,
        "embedding_length_per_layer_input": 0,
        "attention.shared_kv_layers": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": [True] * 5 + [False],
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.freq_base_swa": 1e4,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
    }
    common = settings(2816, 16, [8] * 5 + [2], 512, (128, 8, 704))
    return Outline("gemma4", [layer(8, 256)] * 5 + [full], 30, 262144, common | own, is_tied=True)


def gpt_oss() -> Outline:
    layer = attention(2880, 64, 8, 64) | experts(2880, 2880, 32)
    layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items()}
    layer |= norms(2880, "attn_norm post_attention_norm") | {"attn_sinks": (64,)}
    own = {
        "feed_forward_length": 2880,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    }
    return Outline("gpt-oss", [layer] * 4, 24, 201088, settings(2880, 64, 8, 64, (32, 4, 2880)) | own)


def qwen() -> Outline:
    layer = attention(2048, 32, 4, 128) | experts(2048, 768, 128)
    layer |= norms(2048, "attn_norm ffn_norm") | norms(128, "attn_q_norm attn_k_norm")
    common = settings(2048, 32, 4, 128, (128, 8, 768))
    return Outline("qwen3moe", [layer] * 6, 48, 151936, common | {"feed_forward_length": 6144})


def glm() -> Outline:
    latent: Shapes = {
        "attn_q_a": (768, 2048),
        "attn_q_a_norm": (768,),
        "attn_q_b": (20 * 256, 768),
        "attn_kv_a_mqa": (512 + 64, 2048),
        "attn_kv_a_norm": (512,),
        "attn_k_b": (20, 512, 192),
        "attn_v_b": (20, 256, 512),
        "attn_output": (2048, 20 * 256),
    } | norms(2048, "attn_norm ffn_norm")
    sparse = latent | experts(2048, 1536, 64) | mlp(2048, 1536, "_shexp") | {"exp_probs_b.bias": (64,)}
    own = {
        "feed_forward_length": 10240,
        "leading_dense_block_count": 1,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.value_length": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "rope.dimension_count": 64,
        "expert_shared_count": 1,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
    }
    common = settings(2048, 20, 1, 512 + 64, (64, 4, 1536))
    return Outline("deepseek2", [latent | mlp(2048, 10240)] + [sparse] * 5, 47, 154880, common | own)


MODELS: dict[str, Callable[[], Outline]] = {
    "gemma-4-26b": gemma,
    "gpt-oss-20b": gpt_oss,
    "qwen3-coder-30b": qwen,
    "glm-4.7-flash": glm,
}


def tensors_of(model: Outline, vocabulary: int) -> Tensors:
    """Those that stay floats are drawn, and the others are only shapes."""
    hidden, rng = model.settings["embedding_length"], torch.Generator().manual_seed(0)
    shapes: Shapes = {"token_embd": (vocabulary, hidden), "output_norm": (hidden,)}
    shapes |= {} if model.is_tied else {"output": (vocabulary, hidden)}
    for index, layer in enumerate(model.layers):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}

    def draw(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name.endswith(("bias", "gate_inp")):
            return torch.randn(shape, generator=rng) / math.sqrt(hidden)
        return torch.ones(shape) if len(shape) == 1 else torch.empty(shape, device="meta")

    tensors = {
        name if name.endswith((".bias", ".scale")) else f"{name}.weight": draw(name, shape)
        for name, shape in shapes.items()
    }
    if model.architecture == "gemma4":
        # Only the first quarter of a full layer's pairs turn.
        tensors["rope_freqs.weight"] = torch.where(torch.arange(256) < 64, 1.0, 1e30)
    return tensors


def write(model: Outline, target: Path) -> None:
    vocabulary = model.vocabulary * len(model.layers) // model.all_layers // 64 * 64
    is_mxfp4 = model.architecture == "gpt-oss"
    out = gguf.GGUFWriter(target, model.architecture)
    out.add_file_type(gguf.LlamaFileType["MOSTLY_MXFP4_MOE" if is_mxfp4 else "MOSTLY_Q4_0"])
    for key, value in (model.settings | {"block_count": len(model.layers)}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{model.architecture}.{key}", value, kind)

    def block_type(name: str, role: str) -> str:
        if is_mxfp4:
            return "MXFP4" if "_exps" in name else "Q8_0"
        return "Q6_K" if role == "head" else "Q4_0"

    random_quantized.finish_gguf(out, tensors_of(model, vocabulary), vocabulary, model.is_tied, block_type)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("target", type=Path)
    args = parser.parse_args()
    write(MODELS[args.model](), args.target)


if __name__ == "__main__":
    main()
