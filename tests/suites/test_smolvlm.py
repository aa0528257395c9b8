"""Real weights on real pictures: SmolVLM-256M, as published and as llama.cpp's own converter writes it."""

import base64
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from conftest import DEWAR, ROOT, run, serve
from PIL import Image
from test_images import CHAT, GREEDY

pytestmark = pytest.mark.slow

QUESTION, TOKENS = "Describe this picture.", 24


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    home = tmp_path_factory.mktemp("smolvlm")
    run(DEWAR, "pull", "HuggingFaceTB/SmolVLM-256M-Instruct", env=os.environ | {"DEWAR_HOME": str(home)})
    (config,) = home.glob("models/*/*/*/config.json")
    convert = [sys.executable, Path(os.environ["LLAMA_CPP_SOURCE"]) / "convert_hf_to_gguf.py", config.parent]
    run(*convert, "--outtype", "bf16", "--outfile", home / "smolvlm-BF16.gguf")
    run(*convert, "--outtype", "f16", "--outfile", home / "mmproj-smolvlm-F16.gguf", "--mmproj")
    return {"folder": config.parent, "gguf": home / "smolvlm-BF16.gguf"}


@pytest.fixture(scope="module", params=["newspaper", "screenshot"])
def picture(request):
    newspaper = Path(os.environ["LLAMA_CPP_SOURCE"]) / "tools/mtmd/test-1.jpeg"
    return newspaper if request.param == "newspaper" else ROOT / "docs/chat-page.png"


@pytest.fixture(scope="module")
def expected(model, picture):
    """The prompt's length, and the tokens of transformers' reply with their log-probabilities."""
    folder = model["folder"]
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=64,
    )
    text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:"
    inputs = processor(text=text, images=[Image.open(picture).convert("RGB")], return_tensors="pt")
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    reply = oracle.generate(
        **inputs, max_new_tokens=TOKENS, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    best = torch.cat(reply.logits).log_softmax(-1).max(-1)
    return inputs["input_ids"].shape[1], best.indices.tolist(), best.values.numpy()


@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_it_describes_a_picture_as_transformers_does(model, picture, expected, kind):
    url = f"data:image/{picture.suffix[1:]};base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    with serve(model[kind], "--cache-disk", "off", "--kv-cache", "f16") as server:
        options = GREEDY | {"max_tokens": TOKENS, "ignore_eos": False}
        reply = server.post(CHAT, messages=[{"role": "user", "content": content}], **options)
    (choice,), (prompt_tokens, ids, logprobs) = reply["choices"], expected
    found = [token["logprob"] for token in choice["logprobs"]["content"]]
    assert (reply["usage"]["prompt_tokens"], choice["token_ids"]) == (prompt_tokens, ids)
    error = np.abs(found - logprobs[: len(found)]).max()
    print(f"{kind}: {prompt_tokens} tokens, off by at most {error:.4f}: {choice['message']['content']}")
    assert error < 0.05
