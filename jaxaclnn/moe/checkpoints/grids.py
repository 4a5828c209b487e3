"""Scales that each serve a block of a matrix, restated as ours: a row for each group of rows."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import missing, require


class Block(NamedTuple):
    """The weights that share a scale. The last blocks may be short on both axes."""

    rows: int  # along k
    columns: int = 1


def from_disk(name: str, scale: np.ndarray) -> np.ndarray:
    """One number, [n] or [blocks along n, blocks along k], as a grid with k first."""
    is_grid = scale.ndim <= 2 and scale.size
    require(is_grid, name, f"shape {scale.shape}", "one number, [n] or a matrix")
    return scale.reshape(-1, 1).T if scale.ndim < 2 else scale.T


def block_of(grid: np.ndarray, k: int, n: int, stated: Collection[Block], setting: str) -> Block:
    """The one of the `stated` blocks that gives this grid. Shapes would hide a short last one."""
    if grid.shape in ((1, 1), (1, n)):
        return Block(k, n // grid.shape[1])
    found = f"{len(grid)} x {grid.shape[1]} scales over k = {k} and n = {n}"
    if not stated:
        raise missing(setting, f"the checkpoint's, since {found} may hide a short last block")
    fitting = {
        Block(min(rows, k), min(columns, n))
        for rows, columns in stated
        if grid.shape == (ceil_div(k, rows), ceil_div(n, columns))
    }
    got = " and ".join(f"{rows} along k by {columns} along n" for rows, columns in sorted(stated))
    advice = ": keep only these experts' part of the configuration" if fitting else ""
    require(len(fitting) == 1, setting, got, f"exactly one size that gives {found}{advice}")
    return fitting.pop()


def in_groups(grid: np.ndarray, k: int, n: int, block: Block, size: int) -> np.ndarray:
    """[ceil(k / size), n]. No group of `size` rows may span two blocks."""
    return grid[np.arange(0, k, size) // block.rows][:, np.arange(n) // block.columns]
