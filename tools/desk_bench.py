"""Benchmarks of a server with several models. Each engine runs in turn, round by round.

desk_bench.py embedding FOLDER GGUF --peer DIR [--quant 8bit]
    Texts a second, against sentence-transformers on the folder and llama-server on the same model's GGUF.
desk_bench.py waiting LONG_MODEL SHORT_MODEL [--quant 4bit]
    The time to a short completion's first token, alone and while the other model reads 8,000 tokens.
"""

from __future__ import annotations

import argparse
import contextlib
import random
import threading
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from bench_servers import DEWAR, ask, served, spread, timed
from sentence_transformers import SentenceTransformer

BATCH, LONG_PROMPT, SHORT_PROMPT = 32, 8000, 64


def embedding(args: argparse.Namespace, flags: list[object]) -> None:
    torch.set_num_threads(args.threads)
    oracle = SentenceTransformer(str(args.first), device="cpu")
    paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    most = (oracle.max_seq_length or 512) - 2
    fitting = [text for text in paragraphs if 8 <= len(oracle.tokenizer.tokenize(text)) <= most]
    texts = random.Random(0).sample(fitting, 512)
    batches = [texts[start : start + BATCH] for start in range(0, len(texts), BATCH)]
    peer = [args.peer / "llama-server", "--embeddings", "-m", args.second, "-t", args.threads, "-np", 8, "-c", 4096]
    with served([DEWAR, "serve", "--model", args.first, *flags], "/ready") as own, served(peer, "/health") as other:

        def through(url: str) -> list[list[float]]:
            replies = (ask(f"{url}/v1/embeddings", {"input": batch}) for batch in batches)
            return [item["embedding"] for reply in replies for item in reply["data"]]

        # It sorts all texts by length, which saves it most of its padding.
        engines: dict[str, Callable[[], Any]] = {
            "Dewar": lambda: through(own),
            "sentence-transformers": lambda: oracle.encode(texts, batch_size=BATCH, normalize_embeddings=True),
            "llama-server": lambda: through(other),
        }
        vectors = {name: np.array(work()) for name, work in engines.items()}
        rounds = [{name: timed(work) for name, work in engines.items()} for _ in range(args.rounds)]
    tokens = sum(len(oracle.tokenizer.encode(text)) for text in texts)
    print(f"{len(texts)} texts of {tokens} tokens in all, {BATCH} to a request")
    for name in engines:
        speed = spread([len(texts) / times[name] for times in rounds], 0)
        ratio = spread([times[name] / times["Dewar"] for times in rounds])
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(1).min()
        print(f"{name:22} {speed} texts/s   Dewar is {ratio}x   least cosine {cosine:.5f}")


def waiting(args: argparse.Namespace, flags: list[object]) -> None:
    with served([DEWAR, "serve", "--model", args.first, "--model", args.second, *flags], "/ready") as url:
        long_model, short_model = (model["id"] for model in ask(f"{url}/v1/models")["data"])
        rng = random.Random(0)

        def first_token(model: str, length: int) -> float:
            body = {"model": model, "prompt": [rng.randrange(100, 10_000) for _ in range(length)], "max_tokens": 1}
            return timed(lambda: ask(f"{url}/v1/completions", body))

        def sample() -> list[float]:
            times = []
            for _ in range(4 * args.rounds):
                time.sleep(rng.uniform(0.2, 0.7))
                times.append(first_token(short_model, SHORT_PROMPT))
            return times

        def read_long_prompt() -> None:
            # The server is gone before it ends.
            with contextlib.suppress(OSError):
                first_token(long_model, LONG_PROMPT)

        first_token(short_model, SHORT_PROMPT)
        alone = sample()
        threading.Thread(target=read_long_prompt, daemon=True).start()
        beside, progress = sample(), ask(f"{url}/status")["queue"]["prefill"]
    if not progress:
        raise SystemExit("the long prompt ended too soon; take a larger model, or fewer rounds")
    print(f"Seconds to the first token: alone {spread(alone)}, beside the long prompt {spread(beside)}")
    print(f"Meanwhile {progress['done']} of its {progress['total']} tokens were read")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["embedding", "waiting"])
    parser.add_argument("first", type=Path)
    parser.add_argument("second", type=Path)
    parser.add_argument("--peer", type=Path, help="the folder of llama-server")
    parser.add_argument("--quant", default="none")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.benchmark == "embedding" and not args.peer:
        parser.error("embedding needs --peer")
    flags = ["--quant", args.quant, "--threads", args.threads, "--device", "cpu", "--cache-disk", "off"]
    (embedding if args.benchmark == "embedding" else waiting)(args, flags)


if __name__ == "__main__":
    main()
