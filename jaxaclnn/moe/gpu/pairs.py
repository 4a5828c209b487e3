"""Turns the codes in a register's two halves into a pair of bfloat16, in any GPU's instructions.

A conversion instruction takes several clocks, and sm_80 has none for FP8, so bits are moved into
place instead. The interpreter runs none of this. The tests run its PTX on every code.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import utils
from jax.extend.mlir import ir

from jaxaclnn.core import compat
from jaxaclnn.moe.gpu.registers import constant
from jaxaclnn.moe.packed import Element

arith = compat.mlir_dialect("arith")

Word: TypeAlias = Any  # an MLIR i32, whatever it holds
# What the low and the high half are multiplied by: a pair of bfloat16, or two float32.
Scale: TypeAlias = Word | tuple[Word, Word]
_SIGN = 0x8000


def elements(element: Element, word: Word, plane: int) -> Word:
    """The exact values of one plane of two halfwords."""
    if element == "e2m1":
        return _small_float(word, 4 * plane, exponent=2, mantissa=1)
    if element == "e4m3":
        return _e4m3(word, 8 * plane)
    # From 128 on, a bfloat16 counts in ones.
    if element == "int4":
        return _fma(_field_into(136, word, -4 * plane, 0xF), _pair(1), _pair(-136))
    rest = _field_into(128, word, -8 * plane, 0x7F)
    return _fma(rest, _pair(1), _field_into(-128, word, -8 * plane, 0x80))  # that, or -256


def scale_at(dtype: Any, low: Sequence[Word], high: Sequence[Word], place: int) -> Scale:
    """From entry `place` of two runs of stored scales. It is a pair if bfloat16 holds them."""
    index, byte = divmod(place * dtype.itemsize, 4)
    words = low[index], high[index]
    if dtype == jnp.float32:
        return words
    first = byte & 2  # of the halfword that holds the entry
    halfwords = utils.prmt(*words, constant(0x5410 + 0x1111 * first))
    if dtype == jnp.float16:
        return _from_float16(halfwords), _from_float16(_shifted(halfwords, -16))
    if dtype == jnp.float8_e4m3fn:
        return _e4m3(halfwords, 8 * (byte & 1))
    if dtype == jnp.float8_e8m0fnu:  # code 0 is subnormal, and becomes zero
        power = _field(halfwords, 7 - 8 * (byte & 1), 0x7F80)
        return _fma(power, _pair(0), power)  # code 255 is infinite so far, and becomes NaN
    return halfwords


def for_both(scale: Scale, half: int) -> Scale:
    """One half's scale."""
    if isinstance(scale, tuple):
        return scale[half], scale[half]
    return utils.prmt(scale, scale, constant(0x3232 if half else 0x1010))


def scaled(values: Word, scale: Scale, offset: Scale | None = None) -> Word:
    """`values * scale + offset`, as in float32, and rounded to bfloat16. Offsets are float32."""
    if not isinstance(scale, tuple):
        return _times(values, scale)
    wide = _shifted(values, 16), arith.andi(values, constant(0xFFFF0000))
    terms = zip(wide, scale, offset or [constant(_SIGN << 16)] * 2, strict=True)
    low, high = (_instruction("fma.rn.f32", *term) for term in terms)
    return _instruction("cvt.rn.bf16x2.f32", high, low)


def _small_float(word: Word, start: int, *, exponent: int, mantissa: int) -> Word:
    """Its fields go into a bfloat16's, subnormals too, and a product makes up for the bias."""
    size = exponent + mantissa
    sign = _field(word, 15 - size - start, _SIGN)
    magnitude = _field(word, 7 - mantissa - start, (2**size - 1) << (7 - mantissa))
    return _times(arith.ori(sign, magnitude), _pair(2.0 ** (128 - 2 ** (exponent - 1))))


def _e4m3(word: Word, start: int) -> Word:
    """NaN's code reads as 480. That alone overflows here, and infinity times zero is NaN."""
    values = _small_float(word, start, exponent=4, mantissa=3)
    return _fma(_times(values, _pair(1.125 * 2.0**119)), _pair(0), values)


def _from_float16(word: Word) -> Word:
    """Of the low half, as float32."""
    half = arith.trunci(ir.IntegerType.get_signless(16), word)
    return _instruction("cvt.f32.f16", half)


def _field(word: Word, left: int, mask: int) -> Word:
    return arith.andi(_shifted(word, left), _both(mask))


def _field_into(number: float, word: Word, left: int, mask: int) -> Word:
    """The bits of `number`, flipped by a field's. From two steps, `ptxas` makes one and a move."""
    operands = _shifted(word, left), _both(mask), _pair(number)
    code = f"lop3.b32 $0, $1, $2, $3, {0xF0 & 0xCC ^ 0xAA};"
    return utils.inline_ptx(code, *operands, result_types=word.type)


def _shifted(word: Word, left: int) -> Word:
    return (arith.shli if left > 0 else arith.shrui)(word, constant(abs(left)))


def _times(a: Word, b: Word) -> Word:
    return _fma(a, b, _both(_SIGN))  # sm_80 has no plain product


def _fma(a: Word, b: Word, c: Word) -> Word:
    return _instruction("fma.rn.bf16x2", a, b, c)


def _instruction(name: str, *operands: Any) -> Word:
    code = f"{name} {', '.join(f'${n}' for n in range(len(operands) + 1))};"
    return utils.inline_ptx(code, *operands, result_types=constant(0).type)


def _pair(number: float) -> Word:
    return _both(int(np.array(number, jnp.bfloat16).view(np.uint16)))


def _both(bits: int) -> Word:
    return constant(bits * 0x10001)
