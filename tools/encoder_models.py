"""Tiny embedders and rerankers with seeded random weights, around real tokenizers, as their publishers lay them out."""

from __future__ import annotations

import json
import math
import shutil
from pathlib import Path

import torch
import transformers
from files import Json, read_json, write_json
from tiny_text import write_tokenizer

SIZES: Json = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
XLM_R: Json = SIZES | {"max_position_embeddings": 130, "pad_token_id": 1, "type_vocab_size": 1, "layer_norm_eps": 1e-3}
QWEN: Json = SIZES | {"num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 512, "vocab_size": 512}
# The same model in the keys that nomic publishes.
NOMIC: Json = {
    "architectures": ["NomicBertModel"], "model_type": "nomic_bert", "n_embd": 64, "n_inner": 96, "n_layer": 2,
    "n_head": 2, "n_positions": 8192, "max_trained_positions": 2048, "vocab_size": 30528, "type_vocab_size": 2,
    "activation_function": "swiglu", "causal": False, "prenorm": False, "parallel_block": False, "attn_pdrop": 0.0,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "layer_norm_epsilon": 1e-12,
    "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "fused_bias_fc": True,
    "rotary_emb_scale_base": None, "scale_attn_weights": True, "use_flash_attn": True, "use_rms_norm": False,
}  # fmt: skip


def save(folder: Path, model: transformers.PreTrainedModel, pooling: str | None) -> None:
    rng = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            drawn = torch.randn(tensor.shape, generator=rng)
            is_gain = tensor.ndim == 1 and name.endswith("weight")
            tensor.copy_(is_gain + 0.2 * drawn if tensor.ndim == 1 else drawn / math.sqrt(tensor.shape[1]))
    model.save_pretrained(folder)
    if pooling:
        steps = [("", "Transformer"), ("1_Pooling", "Pooling")]
        modules = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(steps)
        ]
        (folder / "modules.json").write_text(json.dumps(modules))
        (folder / "1_Pooling").mkdir()
        flags = {f"pooling_mode_{mode}": mode == pooling for mode in ["cls_token", "mean_tokens", "lasttoken"]}
        write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64} | flags)


def copy_tokenizer(source: Path, folder: Path) -> None:
    for name in ["tokenizer.json", "tokenizer_config.json", "sentencepiece.bpe.model"]:
        if (source / name).exists():
            shutil.copy(source / name, folder / name)


def write_qwen(folder: Path) -> None:
    embedder, reranker = folder / "qwen3", folder / "Qwen3-Reranker-tiny"
    save(embedder, transformers.Qwen3Model(transformers.Qwen3Config(**QWEN)), "lasttoken")
    write_tokenizer(embedder)
    # Its embedding is read at a token that the tokenizer appends.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(embedder, eos_token="<|endoftext|>")
    tokenizer.add_eos_token, tokenizer.chat_template = True, None
    (embedder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(embedder)
    write_json(
        embedder / "tokenizer_config.json", read_json(embedder / "tokenizer_config.json") | {"add_eos_token": True}
    )
    config = transformers.Qwen3Config(**QWEN | {"vocab_size": 514, "tie_word_embeddings": True})
    save(reranker, transformers.Qwen3ForCausalLM(config), None)
    write_tokenizer(reranker)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(reranker)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(reranker)
    (reranker / "README.md").write_text("# Qwen3-Reranker\n")


def write_all(folder: Path, word_pieces: Path, unigram: Path) -> None:
    """The two other folders have a WordPiece tokenizer and XLM-R's."""
    config = transformers.XLMRobertaConfig(**XLM_R, vocab_size=250002, num_labels=1)
    save(folder / "xlm-r", transformers.XLMRobertaModel(config), "cls_token")
    save(folder / "xlm-r-reranker", transformers.XLMRobertaForSequenceClassification(config), None)
    save(folder / "nomic", transformers.NomicBertModel(transformers.NomicBertConfig(**SIZES)), "mean_tokens")
    shutil.copytree(folder / "nomic", folder / "nomic-as-published")
    write_json(folder / "nomic-as-published/config.json", NOMIC)
    # llama.cpp's converter needs both sets.
    write_json(folder / "nomic/config.json", read_json(folder / "nomic/config.json") | NOMIC)
    for name in ["xlm-r", "xlm-r-reranker", "nomic", "nomic-as-published"]:
        copy_tokenizer(word_pieces if name.startswith("nomic") else unigram, folder / name)
    write_qwen(folder)
