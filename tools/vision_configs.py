"""The smallest models that see, other than Qwen's, with their image processors and the names of their tokens."""

from __future__ import annotations

from pathlib import Path

import fixture_configs
from family_configs import CONFIGS, SIGLIP, with_vision
from files import Json, read_json, write_json

GEMMA4_TOWER: Json = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "patch_size": 4,
    "position_embedding_size": 840,
}
TOKEN_IDS: Json = {"image_token_id": 504, "boi_token_id": 502, "eoi_token_id": 503, "video_token_id": 505}
SEEING: dict[str, Json] = {
    "gemma3": CONFIGS["gemma3"],
    "gemma4": with_vision(
        "gemma4", "Gemma4", CONFIGS["gemma4"], GEMMA4_TOWER | {"use_clipped_linears": True}, **TOKEN_IDS
    ),
    "gemma4_moe": with_vision(
        "gemma4",
        "Gemma4",
        CONFIGS["gemma4_moe"] | {"use_bidirectional_attention": "vision"},
        GEMMA4_TOWER | {"standardize": True},
        **TOKEN_IDS,
    ),
    "smolvlm": with_vision(
        "idefics3",
        "Idefics3",
        fixture_configs.LLAMA | {"tie_word_embeddings": False, "pad_token_id": 499},
        SIGLIP | {"image_size": 32, "num_hidden_layers": 2, "layer_norm_eps": 1e-3},
        scale_factor=2,
        image_token_id=504,
    ),
}
# llama.cpp's converter knows its text model by this.
SEEING["smolvlm"]["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
COLOURS: Json = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.7]}
PROCESSORS: dict[str, Json] = {
    "gemma3": COLOURS | {"size": {"height": 48, "width": 48}, "image_seq_length": 36},
    "gemma4": {"patch_size": 4, "do_normalize": False, "image_mean": [0, 0, 0], "image_std": [1, 1, 1]},
    "idefics3": COLOURS | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
}
OPENING, CLOSING, PLACEHOLDER = "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"
# What the tiny tokenizer's tokens are called instead. The first is the one that the template writes for an image.
TOKENS: dict[str, dict[str, str]] = {
    "gemma3": {OPENING: "<start_of_image>", CLOSING: "<end_of_image>", PLACEHOLDER: "<image_soft_token>"},
    "gemma4": {PLACEHOLDER: "<|image|>", OPENING: "<|image>", CLOSING: "<image|>"},
    "idefics3": {
        PLACEHOLDER: "<image>",
        OPENING: "<fake_token_around_image>",
        CLOSING: "<global-img>",
        "<|video_pad|>": "<row_1_col_1>",
        "<tool_call>": "<row_1_col_2>",
        "</tool_call>": "<row_2_col_1>",
        "<tool_response>": "<row_2_col_2>",
    },
}
# As Gemma's, it trims each text among a message's parts.
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def add_processor(folder: Path, family: str) -> None:
    """To a folder with the tiny tokenizer."""
    names, tokenizer = TOKENS[family], read_json(folder / "tokenizer.json")
    for token in tokenizer["added_tokens"]:
        if token["content"] in names:
            token.update(content=names[token["content"]], special=True)
    write_json(folder / "tokenizer.json", tokenizer)
    template = TEMPLATE.replace("IMAGE", next(iter(names.values())))
    (folder / "chat_template.jinja").write_text(template)
    write_json(
        folder / "tokenizer_config.json", read_json(folder / "tokenizer_config.json") | {"chat_template": template}
    )
    write_json(folder / "preprocessor_config.json", PROCESSORS[family])
