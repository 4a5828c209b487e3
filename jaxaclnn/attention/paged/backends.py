"""The back ends of paged attention and of writing pages, from the most preferred."""

import functools

from jaxaclnn.attention.ampere.tiles import AmpereAttentionTiles
from jaxaclnn.attention.cpu.backend import KERNELS
from jaxaclnn.attention.hopper.tiles import GpuAttentionTiles
from jaxaclnn.attention.paged import cpu, reference, sample, xla
from jaxaclnn.attention.paged.kernels import limits
from jaxaclnn.attention.paged.problem import FIELDS, WRITE_FIELDS, Forward, Writer
from jaxaclnn.attention.tpu.tiles import TpuAttentionTiles
from jaxaclnn.attention.xla.tiles import AttentionTiles
from jaxaclnn.dispatch import Backend, Registry, TileSize
from jaxaclnn.pallas import hardware


def _tpu() -> Forward:
    from jaxaclnn.attention.paged.kernels.tpu import forward

    return forward


def _hopper() -> Forward:
    from jaxaclnn.attention.paged.kernels.hopper import forward

    return forward


def _ampere() -> Forward:
    from jaxaclnn.attention.paged.kernels.ampere import forward

    return forward


FORWARD = Registry[Forward](
    "paged attention",
    (
        Backend(
            "pallas_tpu",
            _tpu,
            FIELDS,
            hardware.TPU,
            TpuAttentionTiles,
            limits.tpu_tiles,
            limits.tpu_refusal,
            hardware.uncompiled_on_tpu,
            limits.tpu_tile_refusal,
            tile_size=lambda tiles: TileSize(*tiles.forward),
        ),
        Backend(
            "pallas_gpu",
            _hopper,
            FIELDS,
            hardware.HOPPER,
            GpuAttentionTiles,
            limits.hopper_tiles,
            limits.hopper_refusal,
            tile_size=lambda tiles: TileSize(limits.GPU_ROWS, tiles.stages * tiles.forward_keys),
        ),
        Backend(
            load=_ampere,
            honours=FIELDS,
            tiles=AmpereAttentionTiles,
            default_tiles=limits.ampere_tiles,
            refusal=limits.ampere_refusal,
            tile_refusal=limits.ampere_tile_refusal,
            tile_size=lambda tiles: TileSize(limits.GPU_ROWS, tiles.stages * tiles.forward[1]),
            **hardware.AS_AMPERE,
        ),
        Backend[Forward](
            "cpu",
            lambda: functools.partial(cpu.forward, KERNELS.loaded().call),
            FIELDS,
            KERNELS.hardware,
            refusal=cpu.refusal,
        ),
        Backend[Forward](
            "xla", lambda: xla.forward, FIELDS, None, AttentionTiles, xla.default_tiles
        ),
        Backend[Forward]("reference", lambda: reference.forward, FIELDS),
    ),
    sample.FORWARD,
)
WRITE = Registry[Writer](
    "writing pages",
    (
        Backend[Writer](
            "cpu",
            lambda: functools.partial(cpu.write, KERNELS.loaded().call),
            WRITE_FIELDS,
            KERNELS.hardware,
        ),
        Backend[Writer]("xla", lambda: xla.write, WRITE_FIELDS),
    ),
    sample.WRITE,
)
Implementation = (
    str | AttentionTiles | TpuAttentionTiles | GpuAttentionTiles | AmpereAttentionTiles | None
)
