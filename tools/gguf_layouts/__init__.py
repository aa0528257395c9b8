"""How llama.cpp lays out each family. A module has `architecture`, `add_settings` and `tensors`."""

from types import ModuleType

from gguf_layouts import flint, granite, llama, nemotron, qwen4, qwen35

FAMILIES: dict[str, ModuleType] = {
    "llama": llama,
    "smollm3": llama,
    "granite": granite,
    "granitemoe": granite,
    "qwen3": llama,
    "qwen3_5": qwen35,
    "qwen3_5_moe": qwen35,
    "qwen4_exp": qwen4,
    "nemotron_h": nemotron,
    "flint": flint,
}
