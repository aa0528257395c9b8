"""The tokenizer and the prompts of the tiny checkpoints."""

from __future__ import annotations

import random
from pathlib import Path

import tokenizers
import transformers
from files import Json, write_json

VOCAB_SIZE = 512
PROMPT_TOKENS = 150
CONTROL_TOKENS = [
    "<|endoftext|>", "<|im_start|>", "<|im_end|>",
    "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>",
]  # fmt: skip
MARKUP_TOKENS = [
    "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>",
    "<think>", "</think>",
]  # fmt: skip
ADDED_TOKENS = CONTROL_TOKENS + MARKUP_TOKENS
TOKEN_ID = {t: VOCAB_SIZE - len(ADDED_TOKENS) + i for i, t in enumerate(ADDED_TOKENS)}
END_OF_TEXT, END_OF_TURN = TOKEN_ID["<|endoftext|>"], TOKEN_ID["<|im_end|>"]

SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CORPUS = """
The keeper of the lighthouse wrote down the weather every morning, and every
evening she counted the boats that came back into the harbour. There were 27 on
Monday and 31 on Friday. Nobody had asked her to keep these numbers; she thought
that somebody might want them later. When the winter storms closed the northern
road, a traveller stopped at the station and read through all of her notebooks.
"It's a system," he said, "but who is the user, and who is the assistant?" They
talked about rivers, engines, gardens, letters and the price of bread until the
lamp needed oil again. He ordered coffee at the café, paid 4.50, and left a naïve
drawing of the mountains, signed 灯台, beside the window. Spring brought painters,
children, questions and longer days, while the small machine in the corner went
on printing its answers, one word after another, without ever looking outside.
"""


def write_tokenizer(folder: Path) -> None:
    """Train a byte-level BPE whose added tokens fill the top of the vocabulary."""
    pre = tokenizers.pre_tokenizers
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.normalizer = tokenizers.normalizers.NFC()
    bpe.pre_tokenizer = pre.Sequence([
        pre.Split(tokenizers.Regex(SPLIT_PATTERN), "isolated"),
        pre.ByteLevel(add_prefix_space=False, use_regex=False),
    ])  # fmt: skip
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - len(ADDED_TOKENS),
        initial_alphabet=pre.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator([" ".join(CORPUS.split())], trainer)
    bpe.add_special_tokens(CONTROL_TOKENS)
    bpe.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in MARKUP_TOKENS])
    if any(bpe.token_to_id(token) != id_ for token, id_ in TOKEN_ID.items()):
        raise RuntimeError("the corpus is too short to fill the vocabulary")
    bpe.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE)
    write_json(folder / "tokenizer_config.json", {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "clean_up_tokenization_spaces": False,
        "model_max_length": 4096,
        "chat_template": CHAT_TEMPLATE,
    })  # fmt: skip
    write_json(folder / "generation_config.json", {"eos_token_id": [END_OF_TURN, END_OF_TEXT]})


def make_prompt(folder: Path, seed: int) -> Json:
    """Grow a conversation of random words until it is long enough."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    rng, words = random.Random(seed), CORPUS.split()
    system = " ".join(rng.choices(words, k=8))
    # The end-of-text token restarts qwen4_exp's n-gram history mid-prompt.
    user = " ".join(rng.choices(words, k=8)) + "<|endoftext|>"
    while True:
        user += " " + rng.choice(words)
        messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) >= PROMPT_TOKENS:
            return {"messages": messages, "prompt": text, "prompt_ids": ids}
