"""Write a very small hybrid model with an MTP head, in each layout, and DFlash drafters for it.

    make_drafters.py OUT_DIR

Each `drafts.json` holds what the outside reference guesses after the first tokens of the model's prompt: transformers'
MTP module for the head, and the authors' `dflash` package for the drafters. That package pins an older transformers,
so install it with `pip install --no-deps dflash==0.1.0`.
"""

from __future__ import annotations

import copy
import sys
from pathlib import Path
from typing import Any

import drafts
import make_tiny
import tiny_configs
import tiny_oracles
import tiny_weights
import to_gguf
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel, extract_context_feature
from files import Json, read_json, write_json
from fixture_configs import QWEN35
from safetensors.torch import save_file
from tiny_text import VOCAB_SIZE
from transformers import Qwen3Config

TARGET = copy.deepcopy(QWEN35)
TARGET["text_config"] |= {"mtp_num_hidden_layers": 1, "tie_word_embeddings": True}
TARGET["tie_word_embeddings"] = True

DFLASH: Json = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e7,
    "max_position_embeddings": 4096,
    "use_sliding_window": True,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_target_layers": 2,
    "block_size": 6,
    "dflash_config": {"mask_token_id": VOCAB_SIZE - 1, "target_layer_ids": [0]},
}
DFLASH2 = DFLASH | {
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    # Shorter than the block, so that it limits the view ahead too.
    "sliding_window": 4,
    "dflash_config": {
        "mask_token_id": VOCAB_SIZE - 2,
        "target_layer_ids": [1, 0],
        "block_size": 8,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 8,
        "selector_top_k": 16,
    },
}


def write_dflash(folder: Path, config: Json) -> Any:
    cls = DFlash2DraftModel if config is DFLASH2 else DFlashDraftModel
    drafter, rng = cls(Qwen3Config.from_dict(copy.deepcopy(config))).eval(), torch.Generator().manual_seed(0)
    tensors = {}
    for name, tensor in sorted(drafter.state_dict().items()):
        # Large enough for the convolutions and the selector to decide results.
        is_large = "codebook" in name or "base_kernel" in name
        drawn = (
            torch.randn(tensor.shape, generator=rng) if is_large else tiny_weights.draw(name, tensor.shape, config, rng)
        )
        tensors[name] = drawn.to(torch.bfloat16)
    drafter.load_state_dict(tensors)
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    stored = {name.replace("codebook.weight", "codebook"): tensor for name, tensor in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return drafter


def layer_outputs(model: Any, ids: list[int]) -> list[torch.Tensor]:
    """The embeddings, then each layer's output. transformers' own list has the last one normed."""
    text, outputs = model.model.language_model, []
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output))
        for module in [text.embed_tokens, *text.layers]
    ]
    model.model(input_ids=torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return outputs


def block_drafts(model: Any, drafter: Any, ids: list[int]) -> list[Json]:
    found = []
    for start in drafts.STARTS:
        block = torch.tensor([[ids[start]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
        states = drafter(
            target_hidden=extract_context_feature(layer_outputs(model, ids[:start]), drafter.target_layer_ids),
            noise_embedding=model.get_input_embeddings()(block),
            position_ids=torch.arange(start + drafter.block_size)[None],
        )[:, 1:]
        logits = drafter.compute_logits(states, model.lm_head)
        selects = isinstance(drafter, DFlash2DraftModel)
        tokens = drafter.propose(states, block[:, 0], model.lm_head, 0.0)[0] if selects else logits.argmax(-1)
        found.append(drafts.draft(start, tokens[0].tolist(), logits[0]))
    return found


def main(out_dir: Path) -> None:
    make_tiny.quiet_single_thread()
    target = out_dir / "qwen3_5-mtp"
    make_tiny.make_case(target, TARGET, None, seed=0)
    make_tiny.make_case(out_dir / "qwen3_5-mtp-mlx", TARGET, tiny_configs.Pack(8, 32, keep_mtp=True), seed=0)
    to_gguf.convert(target, out_dir / f"{target.name}.gguf", pre="qwen35")
    model = tiny_oracles.TransformersOracle(target, TARGET).model
    ids = read_json(target / "expected.json")["prompt_ids"]
    drafts.write(target, drafts.from_head(model, ids))
    for name, config in {"dflash": DFLASH, "dflash2": DFLASH2}.items():
        drafts.write(out_dir / name, block_drafts(model, write_dflash(out_dir / name, config), ids))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]))
