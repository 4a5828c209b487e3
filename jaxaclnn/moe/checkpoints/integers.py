"""Reads one expert in the integer formats of compressed-tensors, GPTQ and AWQ."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import require
from jaxaclnn.moe.checkpoints import grids, layouts
from jaxaclnn.moe.checkpoints.grids import Block
from jaxaclnn.moe.checkpoints.stacking import Expert
from jaxaclnn.moe.checkpoints.tensors import Tensors
from jaxaclnn.moe.weights import Int4Weights, Int8Weights

ACTIVATION_ORDER = (
    "a checkpoint made without activation order (desc_act), which would need each expert's input "
    "permuted; these weights are wrong without their g_idx"
)


class Integers(NamedTuple):
    """One expert, whose real weight is (elements - zero) * scale."""

    bits: int
    elements: np.ndarray  # signed, as `Int4Weights` or `Int8Weights` holds them
    n: int
    scale: np.ndarray  # float32 [blocks along k, blocks along n]
    zero: np.ndarray | None = None  # signed, and shaped as the scale
    group_size: int | None = None  # if the checkpoint names each row's group

    @property
    def k(self) -> int:
        return len(self.elements)

    def block(self, stated: Collection[Block], setting: str) -> Block:
        if self.group_size:
            stated, setting = [Block(self.group_size)], "g_idx"
        return grids.block_of(self.scale, self.k, self.n, stated, setting)

    def expert(self, block: Block) -> Expert:
        """In equal groups, which are smaller than the block if the last one is short."""
        sizes = self.k, self.n, block, math.gcd(self.k, block.rows)
        parts = {"scale": grids.in_groups(self.scale, *sizes)}
        if self.zero is not None and self.zero.any():
            parts["offset"] = grids.in_groups(self.scale * -self.zero.astype(np.float32), *sizes)
        if self.bits == 4:
            return Expert(Int4Weights, {"packed": self.elements.view(np.int32)} | parts)
        return Expert(Int8Weights, {"values": self.elements} | parts)


def pack_quantized(tensors: Tensors, stated_bits: Collection[int]) -> Integers:
    """compressed-tensors' words, whose width tells which of the stated sizes they hold."""
    n, k = map(int, tensors.integers("weight_shape", n_and_k=2))
    words = tensors.words("weight_packed", n=n, words=None)
    fitting = [bits for bits in stated_bits if ceil_div(k * bits, 32) == words.shape[1]]
    got = f"{words.shape[1]} words for k = {k}, where {sorted(stated_bits)} bits are stated"
    expected = "words of 4-bit integers, or for from_checkpoint of 8-bit ones"
    require(fitting in ([4], [8]), "weight_packed", got, expected)
    (bits,) = fitting
    octets = layouts.octets_of(layouts.signed(words, bits))
    if bits == 4:
        elements = layouts.nibbles_transposed(octets)[:k]
    else:
        elements = layouts.transposed(octets.view(np.int8))[:k]
    return _with_compressed_scales(tensors, bits, elements, n)


def int_quantized(tensors: Tensors) -> Integers:
    """compressed-tensors' int8, one to a byte."""
    values = tensors.integers("weight", n=None, k=None)
    return _with_compressed_scales(tensors, 8, layouts.transposed(values), len(values))


def gptq(tensors: Tensors, checkpoint_format: str) -> Integers:
    scale = tensors.floats("scales", groups=None, n=None)
    groups, n = scale.shape
    zeros = tensors.words("qzeros", groups=groups, n_over_8=ceil_div(n, 8))
    if checkpoint_format == "gptq":  # taken from the whole word, so a 0 has borrowed
        zeros += np.uint32(0x11111111)
    words = layouts.transposed(layouts.signed(tensors.words("qweight", k_over_8=None, n=n), 4))
    elements = layouts.nibbles_transposed(layouts.octets_of(words))
    size = _named_group_size(tensors, "g_idx", len(elements))
    return Integers(4, elements, n, scale, _zero_points(zeros, 4, n), size)


def awq(tensors: Tensors) -> Integers:
    scale = tensors.floats("scales", groups=None, n=None)
    groups, n = scale.shape
    require(n % 8 == 0, "scales", f"{n} columns", "a multiple of 8, as in the GEMM layout")
    words = layouts.awq_in_order(tensors.words("qweight", k=None, n_over_8=n // 8))
    zeros = layouts.awq_in_order(tensors.words("qzeros", groups=groups, n_over_8=n // 8))
    return Integers(4, layouts.signed(words, 4), n, scale, _zero_points(zeros, 4, n))


def _with_compressed_scales(tensors: Tensors, bits: int, elements: np.ndarray, n: int) -> Integers:
    scale = grids.from_disk("weight_scale", tensors.floats("weight_scale"))
    name, zero = "weight_zero_point", None
    if name in tensors and tensors.integers(name).dtype == np.int8:
        zero = grids.from_disk(name, tensors.take(name))
        require(zero.shape == scale.shape, name, f"shape {zero.T.shape}", "that of weight_scale")
    elif name in tensors:
        require(scale.shape[1] == n, "weight_scale", f"shape {scale.T.shape}", f"n = {n} rows")
        words = tensors.words(name, words=ceil_div(n * bits, 32), groups=len(scale))
        zero = _zero_points(words.T, bits, n)
    size = _named_group_size(tensors, "weight_g_idx", len(elements))
    return Integers(bits, elements, n, scale, zero, size)


def _zero_points(words: np.ndarray, bits: int, n: int) -> np.ndarray:
    return layouts.unpacked(layouts.signed(words, bits), bits)[:, :n]


def _named_group_size(tensors: Tensors, name: str, k: int) -> int | None:
    if name not in tensors or ((index := tensors.integers(name, k=k)) == -1).all():  # -1: unset
        return None
    size = int((index == 0).sum())
    in_runs = size and (index == np.arange(k) // size).all()
    require(in_runs, "experts", "a g_idx that is not equal runs of rows", ACTIVATION_ORDER)
    return size
