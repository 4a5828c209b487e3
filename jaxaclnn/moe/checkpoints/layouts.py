"""Moves elements from the orders on disk to ours, without widening them."""

import math

import numpy as np

_STRIP = 128  # rows; their cache lines stay in L1 while the strip's columns are read


def transposed(x: np.ndarray) -> np.ndarray:
    """A contiguous copy, several times as fast as NumPy's own on a large matrix."""
    (rows, columns), bits = x.shape, np.dtype(f"u{x.itemsize}")
    # Words of several entries are turned first, which leaves the entries a short way to go.
    together = math.gcd(columns, 8 // x.itemsize)
    result = np.empty((columns // together, together, rows), bits)
    for start in range(0, rows, _STRIP):
        strip = np.ascontiguousarray(x[start : start + _STRIP])
        words = np.ascontiguousarray(strip.view(f"u{together * x.itemsize}").T)
        entries = words.view(bits).reshape(len(result), len(strip), together)
        result[..., start : start + _STRIP] = entries.swapaxes(1, 2)
    return result.reshape(columns, rows).view(x.dtype)


def nibbles_transposed(octets: np.ndarray) -> np.ndarray:
    """uint8 [n, k / 2], packed along k, as int32 [k, ceil(n / 8)], packed along n."""
    n = len(octets)
    padded = np.pad(octets, ((0, -n % 8), (0, 0))) if n % 8 else octets
    even, odd = padded[0::2], padded[1::2]
    # Two bytes of neighbouring rows are a square of nibbles, which is turned by itself.
    low, high = (even & 0x0F) | (odd << 4), (even >> 4) | (odd & 0xF0)
    return transposed(np.concatenate([low, high])).reshape(-1, len(even)).view("<i4")


def octets_of(words: np.ndarray) -> np.ndarray:
    """[rows, c] words as uint8 [rows, 4c], lowest bits first."""
    return np.ascontiguousarray(words, "<u4").view(np.uint8)


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """[rows, c] words of signed values of 4 or 8 bits, as int8 [rows, 32c / bits]."""
    octets = octets_of(words).view(np.int8)
    return octets if bits == 8 else nibbles_of(octets)


def nibbles_of(octets: np.ndarray) -> np.ndarray:
    """int8 [rows, c] as its signed nibbles, [rows, 2c], lowest first."""
    return np.stack([(octets << 4) >> 4, octets >> 4], -1).reshape(len(octets), -1)


def signed(words: np.ndarray, bits: int) -> np.ndarray:
    """Words of values that are stored with half their range added, in two's complement."""
    return words ^ np.uint32(0x88888888 if bits == 4 else 0x80808080)


def awq_in_order(words: np.ndarray) -> np.ndarray:
    """AWQ keeps a word's even columns in its low half, and the odd ones in its high half."""

    def spread(half: np.ndarray) -> np.ndarray:
        half = (half | half << 8) & 0x00FF00FF
        return (half | half << 4) & 0x0F0F0F0F

    return spread(words & 0xFFFF) | spread(words >> 16) << 4
