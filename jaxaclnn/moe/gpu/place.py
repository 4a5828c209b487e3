"""Where a warpgroup's results lie, in a kernel that has quantized weights on the left."""

from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.moe.gpu import registers
from jaxaclnn.moe.gpu.geometry import STRIP, PackedGeometry
from jaxaclnn.moe.gpu.schedule import Tile
from jaxaclnn.pallas import gpu

Strips = list[jax.Array]  # each [8, columns]


@dataclass(frozen=True)
class Place:
    """A warpgroup's share of a tile."""

    geometry: PackedGeometry
    tile: Tile

    @property
    def layout(self) -> Any:
        """Of a strip."""
        return registers.strip_layout(self.geometry.adjacent_columns)

    @property
    def row_share(self) -> Any:
        return gpu.warpgroup() if self.geometry.row_shares > 1 else 0

    @property
    def column_share(self) -> Any:
        return gpu.warpgroup() if self.geometry.column_shares > 1 else 0

    @property
    def columns(self) -> Any:
        return self._columns_of(self.tile.column_tile)

    @property
    def out_columns(self) -> Any:
        return self._columns_of(self.tile.out_tile)

    def _columns_of(self, tile: Any) -> Any:
        place = tile * self.geometry.column_shares + self.column_share
        return pl.ds(place * self.geometry.columns, self.geometry.columns)

    def rows(self, strip: int) -> Any:
        top = self.tile.top + self.row_share * self.geometry.tiles.rows + strip * STRIP
        return pl.ds(top, STRIP)

    def spread(self, vector: Any, axis: int) -> jax.Array:
        """Loads a vector, and repeats it to fill a strip in which it runs along `axis`."""
        values = plgpu.load(vector, layout=self.layout.reduce(1 - axis), optimized=False)
        strip = lax.broadcast_in_dim(values, (STRIP, self.geometry.columns), (axis,))
        return plgpu.layout_cast(strip, self.layout)

    def times_row_factors(self, strips: Strips, factors: Any) -> Strips:
        return [x * self.spread(factors.at[self.rows(i)], 0) for i, x in enumerate(strips)]
