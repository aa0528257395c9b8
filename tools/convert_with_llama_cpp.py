"""Convert tiny checkpoints with llama.cpp's own converter, which `LLAMA_CPP_SOURCE` names the folder of.

    convert_with_llama_cpp.py OUT_DIR FOLDER ...

It knows a vocabulary by a hash, so it is told that theirs is a byte-level BPE that splits as Qwen3.5's does.
Encoders keep their own.
A folder with a `preprocessor_config.json` gets an mmproj too.
"""

from __future__ import annotations

import importlib
import os
import runpy
import sys
from pathlib import Path
from typing import Any


def main(out_dir: Path, folders: list[Path]) -> None:
    source = Path(os.environ["LLAMA_CPP_SOURCE"])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    text_model = importlib.import_module("conversion.base").TextModel
    prepare_metadata = text_model.prepare_metadata

    def with_tiny_vocabulary(model: Any, vocab_only: bool) -> None:
        if "BERT" not in model.model_arch.name:
            model.set_vocab, model.get_vocab_base_pre = model._set_vocab_gpt2, lambda _tokenizer: "qwen35"
        prepare_metadata(model, vocab_only)

    text_model.prepare_metadata = with_tiny_vocabulary
    # Published Gemma 4 models tie their head, so the converter of their mmproj does not expect one.
    vision = importlib.import_module("conversion.base").MmprojModel
    get_tensors = vision.get_tensors
    vision.get_tensors = lambda model: (tensor for tensor in get_tensors(model) if tensor[0] != "lm_head.weight")
    convert = runpy.run_path(str(source / "convert_hf_to_gguf.py"))["main"]
    for folder in folders:
        start = [str(folder), "--outtype", "f32", "--outfile"]
        sys.argv[1:] = [*start, str(out_dir / f"{folder.name}.gguf")]
        # It expects an MTP head of all of these.
        sys.argv += ["--no-mtp"] if folder.name.startswith(("qwen3_next", "qwen3_5")) else []
        convert()
        if (folder / "preprocessor_config.json").exists():
            sys.argv[1:] = [*start, str(out_dir / f"mmproj-{folder.name}-F32.gguf"), "--mmproj"]
            convert()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        raise SystemExit(__doc__)
    main(Path(sys.argv[1]), [Path(folder) for folder in sys.argv[2:]])
