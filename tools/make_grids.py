"""Write the tables that the IQ1, IQ2 and IQ3 block types index, as the gguf package has them.

    make_grids.py crates/formats/src/blocks/grids.bin

The tables follow one another in the order of `GRIDS`, with one signed byte per weight.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
from gguf import quants

GRIDS = {
    "IQ2_XXS": (256, 8),
    "IQ2_XS": (512, 8),
    "IQ2_S": (1024, 8),
    "IQ3_XXS": (256, 4),
    "IQ3_S": (512, 4),
    "IQ1_S": (2048, 8),
}


def grid_bytes(name: str) -> bytes:
    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.reshape(GRIDS[name]).astype(np.int8).tobytes()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    Path(sys.argv[1]).write_bytes(b"".join(map(grid_bytes, GRIDS)))
