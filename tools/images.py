"""What transformers answers to a conversation with two images, from their bytes on."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import numpy as np
import tiny_oracles
import torch
import transformers
from files import Json, read_json
from PIL import Image

TEXTS = ["Here is one: ", " and the keeper drew another, ", " so what differs between the two of them? " * 3]
QWEN_MARKUP = "<|vision_start|>{}<|vision_end|>"


def noise(seed: int, height: int, width: int) -> Image.Image:
    """Blotches with sharp edges, which show every slip in resizing or in the order of patches."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), dtype=np.uint8)
    return Image.fromarray(coarse.repeat(3, 0).repeat(3, 1)[:height, :width])


def data_url(image: Image.Image, kind: str = "png", **options: object) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def for_qwen(folder: Path, images: list[Image.Image]) -> tuple[Any, list[str]]:
    """The model's inputs, and each image's text as its processor writes it."""
    seen = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    pads = ("<|image_pad|>" * (int(grid.prod()) // 4) for grid in seen["image_grid_thw"])
    return seen, [QWEN_MARKUP.format(pad) for pad in pads]


def for_gemma3(folder: Path, images: list[Image.Image]) -> tuple[Any, list[str]]:
    seen = transformers.Gemma3ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    pad = "<image_soft_token>" * read_json(folder / "config.json")["mm_tokens_per_image"]
    return {"pixel_values": seen["pixel_values"]}, [f"\n\n<start_of_image>{pad}<end_of_image>\n\n"] * len(images)


def for_gemma4(folder: Path, images: list[Image.Image]) -> tuple[Any, list[str]]:
    seen = transformers.Gemma4ImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    return seen, [f"<|image>{'<|image|>' * int(count)}<image|>" for count in seen.pop("num_soft_tokens_per_image")]


def for_smolvlm(folder: Path, images: list[Image.Image]) -> tuple[Any, list[str]]:
    config, own = read_json(folder / "config.json"), transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    side = config["vision_config"]["image_size"] // config["vision_config"]["patch_size"] // config["scale_factor"]
    processor = transformers.Idefics3Processor(
        own, transformers.PreTrainedTokenizerFast.from_pretrained(folder), side**2
    )
    seen = own([images], return_row_col_info=True, return_tensors="pt")
    texts = [processor.replace_image_token(seen, index) for index in range(len(images))]
    return {"pixel_values": seen["pixel_values"]}, texts


# For each family but Qwen's: its processor, and what its model calls the mask of an image's tokens.
FAMILIES = {
    "gemma3": (for_gemma3, "token_type_ids"),
    "gemma4": (for_gemma4, "mm_token_type_ids"),
    "idefics3": (for_smolvlm, None),
}


def expected(folder: Path) -> Json:
    """One image is too large for the model, and the other too small. No side is whole tokens."""
    config = read_json(folder / "config.json")
    patch, model = config["vision_config"]["patch_size"], tiny_oracles.TransformersOracle(folder, config).model
    images = [noise(1, 15 * patch + 1, 27 * patch - 1), noise(2, 5 * patch - 1, 2 * patch + 1)]
    process, mask_name = FAMILIES.get(config["model_type"], (for_qwen, "mm_token_type_ids"))
    seen, (first, second) = process(folder, images)
    texts = [text.strip() for text in TEXTS] if config["model_type"] in FAMILIES else TEXTS
    text = f"<|im_start|>user\n{texts[0]}{first}{texts[1]}{second}{texts[2]}<|im_end|>\n<|im_start|>assistant\n"
    prompt = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text)
    reply: list[int] = []
    logprobs = []
    for _ in range(12):
        ids = torch.tensor([prompt + reply])
        is_image = ids == model.config.image_token_id
        assert not is_image[0, len(prompt) :].any(), "transformers would take that token for an image's"
        mask = {mask_name: is_image.int()} if mask_name else {}
        row = model(input_ids=ids, use_cache=False, **mask, **seen).logits[0, -1].detach()
        reply.append(int(row.argmax()))
        logprobs.append(float(row.log_softmax(-1).max()))
    parts: list[Json] = [{"type": "text", "text": text} for text in TEXTS]
    for index, image in enumerate(images):
        parts.insert(2 * index + 1, {"type": "image_url", "image_url": {"url": data_url(image)}})
    return {"content": parts, "prompt_tokens": len(prompt), "greedy_ids": reply, "greedy_logprobs": logprobs}
