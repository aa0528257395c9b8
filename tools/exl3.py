"""A decoder of EXL3 modules, written from exllamav3's kernels and apart from Dewar's, and random modules for it."""

from __future__ import annotations

import numpy as np
import torch
from files import Tensors
from numpy.typing import NDArray

Floats = NDArray[np.float64]

TILE = 16
HADAMARD_SIZE = 128
# A module names its codebook by holding a tensor with the multiplier.
MULTIPLIERS = {"mcg": 0xCBAC1FED, "mul1": 0x83DCD12D}


def halves(patterns: object) -> Floats:
    return np.asarray(patterns).astype(np.uint16).view(np.float16).astype(np.float64)


def codebook(name: str) -> Floats:
    """The value of each 16-bit state. The kernels round it to float16, once."""
    states = np.arange(1 << 16, dtype=np.uint32)
    mixed = states * np.uint32(MULTIPLIERS[name]) if name in MULTIPLIERS else states * 89226354 + 64248484
    if name == "mul1":
        byte_sums = mixed.view(np.uint8).reshape(-1, 4).sum(1)
        exact = halves(0x6400 + byte_sums) * halves(0x1EEE) + halves(0xC931)
    else:
        pair = (mixed & 0x8FFF8FFF) ^ 0x3B603B60
        exact = halves(pair & 0xFFFF) + halves(pair >> 16)
    return exact.astype(np.float16).astype(np.float64)


def tile_states(trellis: NDArray[np.int16]) -> NDArray[np.int64]:
    """Each tile is a ring of bits, and its 256 states are windows of 16 that end at evenly spaced places."""
    ring = np.unpackbits(trellis.view("<u4").astype(">u4").view(np.uint8), axis=-1)
    length = ring.shape[-1]
    ends = np.arange(1, TILE * TILE + 1) * length // (TILE * TILE)
    windows = ring[..., (ends[:, None] + np.arange(-16, 0)) % length]
    return windows @ (1 << np.arange(15, -1, -1))


def untiled(values: Floats) -> Floats:
    """Tiles in the order of a tensor core's fragments, as one [in, out] matrix."""
    down, across, _ = values.shape
    # Within a tile, the index runs over: column, pair of rows, half of the columns, half of the rows, row.
    split = values.reshape(down, across, 8, 4, 2, 2, 2)
    return np.einsum("dacpCRr->dRpraCc", split).reshape(down * TILE, across * TILE)


def rotation(size: int) -> Floats:
    """Sylvester's orthonormal Hadamard matrices, along the diagonal."""
    block = np.ones((1, 1))
    while len(block) < HADAMARD_SIZE:
        block = np.block([[block, block], [block, -block]])
    return np.kron(np.eye(size // HADAMARD_SIZE), block / np.sqrt(HADAMARD_SIZE)).astype(np.float64)


def scales(module: Tensors, name: str) -> Floats:
    """Older files hold only signs, a set bit for a minus, from the lowest bit up."""
    if f"{name}h" in module:
        return module[f"{name}h"].double().numpy()
    return np.where(np.unpackbits(module[name].numpy().view(np.uint8), bitorder="little"), -1.0, 1.0)


def decode(module: Tensors) -> torch.Tensor:
    """The [out, in] weight that the module applies. `module` is keyed by the last part of each name."""
    values = codebook(next((name for name in MULTIPLIERS if name in module), "default"))
    inner = untiled(values[tile_states(module["trellis"].numpy())])
    inputs, outputs = inner.shape
    weight = scales(module, "su")[:, None] * (rotation(inputs) @ inner @ rotation(outputs)) * scales(module, "sv")
    return torch.from_numpy(weight.T).float().contiguous()


def random_words(shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    return torch.randint(-(1 << 15), 1 << 15, shape, dtype=torch.int16, generator=rng)


def random_module(shape: tuple[int, int], bits: float, book: str, std: float, rng: torch.Generator) -> Tensors:
    """One whose weight has about the deviation `std`. As in real files, the inputs' scales carry the magnitude."""

    def signed(count: int, size: float) -> torch.Tensor:
        signs = torch.randn(count, generator=rng).sign()
        return (signs * size * (0.5 + torch.rand(count, generator=rng))).half()

    outputs, inputs = shape
    module = {
        "trellis": random_words((inputs // TILE, outputs // TILE, int(16 * bits)), rng),
        "suh": signed(inputs, std / float(codebook(book).std())),
        "svh": signed(outputs, 1.0),
    }
    if book in MULTIPLIERS:
        module[book] = torch.tensor(MULTIPLIERS[book], dtype=torch.uint32).view(torch.int32)
    return module
