"""Train a tiny Qwen3.5-style hybrid and its MTP head on this project's source, so that the head drafts for real.

    train_mtp.py OUT_DIR [--steps N]
    dewar bench --suite drafting --model OUT_DIR --draft mtp

It prints how often the head agrees with the model on files that were held out.
"""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

import tiny_configs
import tokenizers
import torch
from files import Json, write_json
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

ROOT = Path(__file__).resolve().parents[1]
VOCAB_SIZE, BATCH, LENGTH, PEAK_RATE = 1024, 8, 128, 1.5e-3
END = "<|endoftext|>"
CONFIG: Json = tiny_configs.qwen_hybrid(
    "qwen3_5",
    "Qwen3_5",
    vocab_size=VOCAB_SIZE,
    eos_token_id=0,
    # Drafting saves reads of the weights, so it gains nothing while they all fit in a core's own cache.
    hidden_size=256,
    intermediate_size=2048,
    head_dim=64,
    num_attention_heads=2,
    num_key_value_heads=1,
    num_hidden_layers=8,
    layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 2,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    tie_word_embeddings=True,
)["text_config"]


def write_tokenizer(folder: Path, texts: list[str]) -> Any:
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, vocab_size=VOCAB_SIZE, special_tokens=[END], show_progress=False)
    bpe.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    write_json(folder / "tokenizer_config.json", {"eos_token": END, "chat_template": template})
    return bpe


def make_head(config: Any) -> Any:
    width = config.hidden_size
    norms = {name: qwen.Qwen3_5RMSNorm(width) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    layer = qwen.Qwen3_5DecoderLayer(config, config.layer_types.index("full_attention"))
    fc = torch.nn.Linear(2 * width, width, bias=False)
    return torch.nn.ModuleDict(norms | {"fc": fc, "layers": torch.nn.ModuleList([layer])})


def predict(model: Any, head: Any, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits of the model and of the head for the token after each. The head has none for the first."""
    states = model.model(input_ids=tokens, use_cache=False).last_hidden_state
    embedded = head["pre_fc_norm_embedding"](model.model.embed_tokens(tokens[:, 1:]))
    stream = head["fc"](torch.cat([embedded, head["pre_fc_norm_hidden"](states[:, :-1])], dim=-1))
    turns = model.model.rotary_emb(stream, torch.arange(stream.shape[1]).expand(3, len(tokens), -1))
    stream = head["layers"][0](stream, position_embeddings=turns)
    return model.lm_head(states), model.lm_head(head["norm"](stream))


def sample(tokens: torch.Tensor, count: int) -> torch.Tensor:
    return torch.stack([tokens[at : at + LENGTH + 1] for at in torch.randint(len(tokens) - LENGTH, (count,))])


def train(model: Any, head: Any, tokens: torch.Tensor, steps: int) -> None:
    parameters = [*model.parameters(), *head.parameters()]
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = PEAK_RATE * min((step + 1) / 30, 1, 2 * (1 - step / steps))
        batch = sample(tokens, BATCH)
        own, drafted = predict(model, head, batch[:, :-1])
        loss = cross_entropy(own.flatten(0, 1), batch[:, 1:].flatten())
        # The head's job is to agree with the model, not with the text.
        agreement = cross_entropy(drafted.flatten(0, 1), own[:, 1:].detach().softmax(-1).flatten(0, 1))
        optimizer.zero_grad()
        (loss + 0.5 * agreement).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    texts = [file.read_text(encoding="utf-8") for file in sorted(ROOT.glob("crates/**/*.rs"))]
    bpe = write_tokenizer(args.out_dir, texts)
    held_out, seen = texts[::10], [text for index, text in enumerate(texts) if index % 10]
    config = qwen.Qwen3_5TextConfig(**CONFIG, attn_implementation="sdpa")
    model, head = qwen.Qwen3_5ForCausalLM(config).float(), make_head(config)
    train(model, head, torch.tensor(bpe.encode(END.join(seen)).ids), args.steps)

    with torch.no_grad():
        batch = sample(torch.tensor(bpe.encode(END.join(held_out)).ids), 64)
        own, drafted = predict(model, head, batch[:, :-1])
        perplexity = math.exp(cross_entropy(own.flatten(0, 1), batch[:, 1:].flatten()))
        agreement = (own[:, 1:].argmax(-1) == drafted.argmax(-1)).float().mean()
    print(f"held out: perplexity {perplexity:.1f}, and the head agrees with the model on {agreement:.0%} of tokens")
    tensors = model.model.state_dict(prefix="model.") | head.state_dict(prefix="mtp.")
    save_file({name: tensor.bfloat16() for name, tensor in tensors.items()}, args.out_dir / "model.safetensors")
    write_json(args.out_dir / "config.json", CONFIG)


if __name__ == "__main__":
    main()
