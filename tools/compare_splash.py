"""Compare Splash behind Dewar with plain Splash. A Mac seldom holds both, so they are asked in turn.

    compare_splash.py record  http://127.0.0.1:8000 plain.json     while Splash's own server runs
    compare_splash.py compare http://127.0.0.1:8000 plain.json     while `dewar serve --engine splash` runs

Start each afresh, with `--verify-rows all` for its engine. The exit status is 1 if a greedy reply differs.
"""

import argparse
import json
import sys
import time
import urllib.request
from pathlib import Path
from typing import TypedDict

PROMPTS = {
    "prose": "Explain in one paragraph why a vacuum flask keeps tea hot.",
    "code": "Write a Python function that merges overlapping intervals.",
    "long": "".join(f"Day {day}: wind {day * 7 % 31}. " for day in range(1, 60)) + "Which day was calmest?",
}


class Answer(TypedDict):
    text: str
    prompt_tokens: int
    seconds: float


def ask(url: str, model: str, prompt: str) -> Answer:
    body = {"model": model, "messages": [{"role": "user", "content": prompt}], "temperature": 0, "max_tokens": 256}
    headers = {"Content-Type": "application/json"}
    began = time.monotonic()
    with urllib.request.urlopen(
        urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    ) as response:
        reply = json.load(response)
    message = reply["choices"][0]["message"]
    text = "\n".join((message.get(part) or "").strip() for part in ("reasoning_content", "content"))
    return Answer(text=text, prompt_tokens=reply["usage"]["prompt_tokens"], seconds=time.monotonic() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("url")
    parser.add_argument("file", type=Path)
    args = parser.parse_args()
    with urllib.request.urlopen(f"{args.url}/v1/models") as response:
        model = json.load(response)["data"][0]["id"]
    answers = {name: ask(args.url, model, prompt) for name, prompt in PROMPTS.items()}
    if args.action == "record":
        args.file.write_text(json.dumps(answers, indent=2))
        return
    recorded, differs = json.loads(args.file.read_text()), False
    for name, ours in answers.items():
        plain = recorded[name]
        is_same = (ours["text"], ours["prompt_tokens"]) == (plain["text"], plain["prompt_tokens"])
        differs |= not is_same
        print(
            f"{name}: {'the same' if is_same else 'DIFFERENT'}, in {ours['seconds'] / plain['seconds']:.2f}x the time"
        )
    sys.exit(int(differs))


if __name__ == "__main__":
    main()
