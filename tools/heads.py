"""MTP heads: the tensors that a release stores for one, and the outside references that run it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from files import Json, Tensors, read_json, read_tensors
from mlx_vlm.speculative.drafters.nemotron_h_mtp.config import NemotronHMTPConfig
from mlx_vlm.speculative.drafters.nemotron_h_mtp.nemotron_h_mtp import NemotronHMTPDraftModel
from transformers.modeling_layers import MtpModel


def has_head(config: Json) -> bool:
    return bool(config.get("num_nextn_predict_layers") or config.get("text_config", {}).get("mtp_num_hidden_layers"))


def moved(tensors: Tensors, old: str, new: str) -> Tensors:
    return {new + name.removeprefix(old): tensor for name, tensor in tensors.items() if name.startswith(old)}


def inventory(config: Json, body: Tensors) -> Tensors:
    """The head's tensors, with placeholder values. Its layers have the shapes of those in `body`."""
    text = config.get("text_config", config)
    width = text["hidden_size"]
    shapes: dict[str, tuple[int, ...]]
    if config["model_type"] == "nemotron_h":
        layers: Tensors = {}
        for index, kind in enumerate(config["mtp_layers_block_type"]):
            layers |= moved(body, f"backbone.layers.{config['layers_block_type'].index(kind)}.", f"mtp.layers.{index}.")
        shapes = dict.fromkeys(["layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"], (width,))
        shapes["layers.0.eh_proj"] = (width, 2 * width)
    else:
        donor = text["layer_types"].index("full_attention")
        layers = moved(body, f"model.language_model.layers.{donor}.", "mtp.layers.0.")
        layers |= moved(body, "model.language_model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
        shapes = {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (width * text.get("hc_count", 1),)}
        if "hc_count" in text:
            shapes |= {"fc_embedding": (width, width), "fc_hidden": (width, width)}
        else:
            shapes |= {"fc": (width, 2 * width), "norm": (width,)}
    return layers | {f"mtp.{name}.weight": torch.empty(shape) for name, shape in shapes.items()}


class QwenHead:
    """Run by transformers. With several residual streams, the state is all of them, before the final mixer."""

    def __init__(self, model: Any) -> None:
        text = model.config.get_text_config()
        text.num_mtp_layers, text.mtp_layer_types = 1, [text.layer_types[-1]]
        self.model, self.head = model, MtpModel.from_pretrained(model).eval()
        self.has_streams = hasattr(text, "hc_count")
        if self.has_streams:
            for owner in (model.model.language_model, self.head.layers[0]):
                owner.hyper_connection_mixer.register_forward_pre_hook(self.keep_streams)

    def keep_streams(self, _mixer: Any, inputs: tuple[torch.Tensor]) -> None:
        (self.streams,) = inputs

    def target_states(self, ids: list[int]) -> torch.Tensor:
        normed = self.model.model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state
        return self.streams if self.has_streams else normed

    def run(self, states: torch.Tensor, following: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """The logits and the head's own states, where each of `states` is paired with the token that follows it."""
        positions = torch.arange(len(following)).expand(1, 1, -1)
        normed = self.head.forward_layer(0, states, positions, None, input_ids=torch.tensor([following]))
        return self.model.lm_head(normed)[0], self.streams if self.has_streams else normed


class NemotronHead:
    """Run by mlx-vlm on the states of transformers' model, since transformers cannot load this head."""

    def __init__(self, model: Any) -> None:
        folder = Path(model.config.name_or_path)
        self.model = model
        self.head = NemotronHMTPDraftModel(NemotronHMTPConfig(text_config=read_json(folder / "config.json")))
        stored = moved(read_tensors(folder), "mtp.", "")
        weights = {name: mx.array(tensor.float().numpy()) for name, tensor in stored.items()}
        self.head.load_weights(list(self.head.sanitize(weights).items()))

    def target_states(self, ids: list[int]) -> torch.Tensor:
        return self.model.model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state

    def run(self, states: torch.Tensor, following: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        embedded = self.model.get_input_embeddings()(torch.tensor([following]))
        normed, _ = self.head._forward_hidden(mx.array(embedded.numpy()), mx.array(states.numpy()), None, [None])
        states = torch.from_numpy(np.array(normed))
        return self.model.lm_head(states)[0], states


def load(model: Any) -> QwenHead | NemotronHead:
    """The head stored beside a model that transformers has loaded."""
    return NemotronHead(model) if model.config.model_type == "nemotron_h" else QwenHead(model)
