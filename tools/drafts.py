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


def write(folder: Path, drafts: list[Json]) -> None:
    (folder / "drafts.json").write_text(json.dumps(drafts) + "\n")
