"""The `drafts.json` of a fixture: what an outside reference guesses after the first tokens of the model's prompt."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import heads
import tiny_oracles
import torch
from files import Json

# Drafts start after this many tokens: inside the window, beyond it, and on both sides of a page's edge.
STARTS = [1, 5, 31, 32, 70, 100]
CHAIN = 3


def draft(start: int, tokens: list[int], logits: torch.Tensor) -> Json:
    return {"start": start, "tokens": tokens} | tiny_oracles.best_tokens(logits.numpy(), "top1")


def from_head(model: Any, ids: list[int]) -> list[Json]:
    """Each draft token after the first is made from the head's own state."""
    head, drafts = heads.load(model), []
    for start in STARTS:
        tokens = ids[: start + 1]
        states = head.target_states(tokens[:-1])
        for _ in range(CHAIN):
            logits, own = head.run(states, tokens[1:])
            states = torch.cat([states, own[:, -1:]], dim=1)
            tokens.append(int(logits[-1].argmax()))
        drafts.append(draft(start, tokens[-CHAIN:], logits[-CHAIN:]))
    return drafts


def from_assistant(model: Any, assistant: Any, ids: list[int]) -> list[Json]:
    """As `generate` runs Gemma 4's after a step of one token, when the model's cache gives it just the window."""
    drafts, window = [], model.config.sliding_window
    for start in STARTS:
        seen = model.model(input_ids=torch.tensor([ids[:start]]), use_cache=False, return_shared_kv_states=True)
        cached = {kind: seen.shared_kv_states[kind] for kind in ("full_attention", "sliding_attention")}
        cached["sliding_attention"] = tuple(part[:, :, -window:] for part in cached["sliding_attention"])
        tokens, state, rows = [ids[start]], seen.last_hidden_state[:, -1:], []
        for _ in range(CHAIN):
            embedded = model.get_input_embeddings()(torch.tensor([tokens[-1:]]))
            inputs = torch.cat([embedded, state], dim=-1)
            out = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[start]]), shared_kv_states=cached)
            state = out.last_hidden_state
            rows.append(out.logits[0, 0])
            tokens.append(int(rows[-1].argmax()))
        drafts.append(draft(start, tokens[1:], torch.stack(rows)))
    return drafts


def write(folder: Path, drafts: list[Json]) -> None:
    (folder / "drafts.json").write_text(json.dumps(drafts) + "\n")
