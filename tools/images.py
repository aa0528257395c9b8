"""What transformers answers to a conversation with two images, from their bytes on."""

from __future__ import annotations

import base64
import io
from pathlib import Path

import numpy as np
import tiny_oracles
import torch
from files import Json, read_json
from PIL import Image
from tokenizers import Tokenizer
from transformers import Qwen2VLImageProcessorPil

TEXTS = ["Here is one: ", " and the keeper drew another, ", " so what differs between the two of them? " * 3]
MARKUP = "<|vision_start|>{}<|vision_end|>"


def noise(seed: int, height: int, width: int) -> Image.Image:
    """Blotches with sharp edges, which show every slip in resizing or in the order of patches."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse.repeat(3, 0).repeat(3, 1)[:height, :width])


def data_url(image: Image.Image, kind: str = "png", **options: object) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def expected(folder: Path) -> Json:
    """One image is too large for the model, and the other too small. No side is whole tokens."""
    config = read_json(folder / "config.json")
    patch, model = config["vision_config"]["patch_size"], tiny_oracles.TransformersOracle(folder, config).model
    images = [noise(1, 15 * patch + 1, 27 * patch - 1), noise(2, 5 * patch - 1, 2 * patch + 1)]
    seen = Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    first, second = (MARKUP.format("<|image_pad|>" * (int(grid.prod()) // 4)) for grid in seen["image_grid_thw"])
    text = f"<|im_start|>user\n{TEXTS[0]}{first}{TEXTS[1]}{second}{TEXTS[2]}<|im_end|>\n<|im_start|>assistant\n"
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    reply: list[int] = []
    logprobs = []
    for _ in range(12):
        ids = torch.tensor([prompt + reply])
        is_image = ids == config["image_token_id"]
        assert not is_image[0, len(prompt) :].any(), "transformers would take that token for an image's"
        row = model(input_ids=ids, mm_token_type_ids=is_image.int(), use_cache=False, **seen).logits[0, -1].detach()
        reply.append(int(row.argmax()))
        logprobs.append(float(row.log_softmax(-1).max()))
    parts: list[Json] = [{"type": "text", "text": text} for text in TEXTS]
    for index, image in enumerate(images):
        parts.insert(2 * index + 1, {"type": "image_url", "image_url": {"url": data_url(image)}})
    return {"content": parts, "prompt_tokens": len(prompt), "greedy_ids": reply, "greedy_logprobs": logprobs}
