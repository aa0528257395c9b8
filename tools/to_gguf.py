"""Convert a folder of any family that Dewar runs to GGUF, by llama.cpp's conventions.

    to_gguf.py FOLDER OUT.gguf [--pre NAME] [--no-mtp]

Matrices stay bf16, bit for bit. The suites check that llama.cpp reads these files as transformers reads the folders.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gguf
import torch
from files import read_json, read_tensors
from gguf_layouts import FAMILIES


def add_tokenizer(out: gguf.GGUFWriter, folder: Path, pre: str) -> None:
    tokenizer, settings = read_json(folder / "tokenizer.json"), read_json(folder / "tokenizer_config.json")
    added = tokenizer["added_tokens"]
    ids = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens = sorted(ids, key=ids.__getitem__)
    kinds = {t["content"]: gguf.TokenType.CONTROL if t["special"] else gguf.TokenType.USER_DEFINED for t in added}
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre(pre)
    out.add_token_list(tokens)
    out.add_token_types([int(kinds.get(token, gguf.TokenType.NORMAL)) for token in tokens])
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    out.add_bos_token_id(ids[settings["bos_token"] or settings["pad_token"]])
    out.add_eos_token_id(ids[settings["eos_token"]])
    out.add_add_bos_token(False)
    out.add_chat_template(settings["chat_template"])


def is_widened(name: str, tensor: torch.Tensor) -> bool:
    """llama.cpp keeps vectors, convolutions and routers in F32."""
    return tensor.ndim == 1 or tensor.dtype == torch.float32 or "ssm_conv1d" in name or "ffn_gate_inp" in name


def convert(folder: Path, target: Path, pre: str, keep_head: bool = True) -> None:
    outer, stored = read_json(folder / "config.json"), read_tensors(folder)
    layout, config = FAMILIES[outer["model_type"]], outer | outer.get("text_config", {})
    if not keep_head:
        config |= {"mtp_num_hidden_layers": 0, "num_nextn_predict_layers": 0}
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith("mtp.")}
    out = gguf.GGUFWriter(target, layout.architecture(config))
    out.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    layout.add_settings(out, config, stored)
    add_tokenizer(out, folder, pre)
    for name, tensor in layout.tensors(config, stored):
        if is_widened(name, tensor):
            out.add_tensor(name, tensor.float().numpy())
        else:
            out.add_tensor(
                name, tensor.contiguous().view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16
            )
    finish(out)


def finish(out: gguf.GGUFWriter) -> None:
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--pre", default="smollm", help="llama.cpp's name for the pre-tokenizer")
    parser.add_argument("--no-mtp", action="store_true", help="leave the MTP head out")
    args = parser.parse_args()
    convert(args.folder, args.target, args.pre, keep_head=not args.no_mtp)


if __name__ == "__main__":
    main()
