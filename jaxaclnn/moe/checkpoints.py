"""Converters from the int4 layouts that checkpoints use on disk. They run once, on the host.

Each takes one mapping an expert, from the last part of each tensor's name to the tensor. A tensor
that a converter does not know is refused, since leaving it out could change the weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxaclnn.core import arguments
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import missing, require
from jaxaclnn.moe import int4
from jaxaclnn.moe.weights import Int4Weights

Experts = Sequence[Mapping[str, Any]]

_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


class _Matrix(NamedTuple):
    """One expert, whose real weight is (integers - zero) * scale."""

    integers: np.ndarray  # [k, n], in -8..7
    scale: np.ndarray  # [G, n]
    zero: Any = 0
    group_index: np.ndarray | None = None  # [k], if the checkpoint names each row's group
    compensation: np.ndarray | None = None  # [n, parts], which sum to CANN's bias


def from_compressed_tensors(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads compressed-tensors' 4-bit "pack-quantized" format, symmetric or not.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `weight_packed`, `weight_scale` and `weight_shape`, and if present
            `weight_zero_point` and `weight_g_idx`.
        group_size: from the checkpoint's configuration. Needed only if it is not a power of two,
            because shapes cannot then rule out a short last group.
    """

    def read(tensors: _Tensors) -> _Matrix:
        other = _other_compressed_format(tensors)
        require(not other, "experts", other, 'the "pack-quantized" format of 4-bit integers')
        n, k = map(int, tensors.integers("weight_shape", n_and_k=2))
        words = tensors.words("weight_packed", n=n, k_over_8=ceil_div(k, 8))
        if tensors.take("weight_scale").shape == (1,):
            scale = np.tile(tensors.floats("weight_scale", whole_tensor=1), (1, n))
        else:
            scale = tensors.floats("weight_scale", n=n, groups=None).T
        zero: Any = 0
        if "weight_zero_point" in tensors.given:
            zeros = tensors.words("weight_zero_point", n_over_8=ceil_div(n, 8), groups=len(scale))
            zero = _nibbles(zeros.T)[:, :n] - 8
        return _Matrix(_nibbles(words)[:, :k].T - 8, scale, zero, tensors.groups("weight_g_idx", k))

    return _convert(experts, read, group_size)


def from_gptq(
    experts: Experts,
    *,
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None,
    group_size: int | None = None,
) -> Int4Weights:
    """Reads 4-bit GPTQ weights. Those quantized in activation order (`desc_act`) are refused.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `qweight`, `qzeros` and `scales`, and if present `g_idx`.
        checkpoint_format: required. The configuration's `checkpoint_format` or `format`, and
            "gptq" if it has neither. "gptq" stores each zero point less 1 and "gptq_v2" does not;
            the tensors cannot tell which.
        group_size: as in `from_compressed_tensors`.
    """
    if checkpoint_format is None:
        raise missing(
            "checkpoint_format",
            "'gptq' or 'gptq_v2', whose zero points are a step apart: the quantization "
            "configuration's checkpoint_format or format, and 'gptq' only if it has neither",
        )
    arguments.one_of("checkpoint_format", checkpoint_format, ("gptq", "gptq_v2"))

    def read(tensors: _Tensors) -> _Matrix:
        scale = tensors.floats("scales", groups=None, n=None)
        groups, n = scale.shape
        integers = _nibbles(tensors.words("qweight", k_over_8=None, n=n).T).T - 8
        zeros = tensors.words("qzeros", groups=groups, n_over_8=ceil_div(n, 8)).astype(np.uint32)
        if checkpoint_format == "gptq":  # taken from the whole word, so a 0 has borrowed
            zeros += np.uint32(0x11111111)
        zero = _nibbles(zeros)[:, :n] - 8
        return _Matrix(integers, scale, zero, tensors.groups("g_idx", len(integers)))

    return _convert(experts, read, group_size)


def from_awq(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads 4-bit AWQ weights in the GEMM layout.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `qweight`, `qzeros` and `scales`.
        group_size: as in `from_compressed_tensors`.
    """

    def in_order(words: np.ndarray) -> np.ndarray:
        shuffled = _nibbles(words).reshape(*words.shape, 8)
        return shuffled[..., _AWQ_NIBBLE_OF_COLUMN].reshape(len(words), -1) - 8

    def read(tensors: _Tensors) -> _Matrix:
        scale = tensors.floats("scales", groups=None, n=None)
        groups, n = scale.shape
        require(n % 8 == 0, "scales", f"{n} columns", "a multiple of 8, as in the GEMM layout")
        words = tensors.words("qweight", k=None, n_over_8=n // 8)
        zeros = tensors.words("qzeros", groups=groups, n_over_8=n // 8)
        return _Matrix(in_order(words), scale, in_order(zeros))

    return _convert(experts, read, group_size)


def from_vllm_ascend(experts: Experts, *, group_size: int | None = None) -> Int4Weights:
    """Reads the W4A8 weights that ModelSlim writes for vllm-ascend, two to a byte or one.

    It gives `Int4Weights` [e, k, n] with the same values. Call it once, outside `jit`.

    Args:
        experts: for each, `weight` and `weight_scale`, and if grouped `weight_scale_second`.
            `weight_offset` and `weight_offset_second` must be zeros. `scale_bias` must be zeros
            or sum to the compensation bias, which `aclnn.compensation_bias` computes again.
        group_size: as in `from_compressed_tensors`.
    """

    def read(tensors: _Tensors) -> _Matrix:
        scale = tensors.floats("weight_scale", n=None, one=1).T
        n = scale.shape[1]
        stored = tensors.integers("weight", n_or_half=(n,) if n % 2 else (n // 2, n), k=None).T
        require(stored.dtype == np.int8, "weight", f"dtype {stored.dtype}", "int8")
        if stored.shape[1] < n:
            stored = np.stack([(stored << 4) >> 4, stored >> 4], -1).reshape(-1, n)
        narrow = ((stored >= -8) & (stored <= 7)).all()
        require(narrow, "weight", "values beyond -8..7", "a checkpoint of 4-bit weights")
        if "weight_scale_second" in tensors.given:
            second = tensors.floats("weight_scale_second", n=n, groups=None).T
            scale = (scale * second).astype(np.float16).astype(np.float32)  # as its loader rounds
        for name in ("weight_offset", "weight_offset_second"):
            if name in tensors.given:
                require(not tensors.take(name).any(), name, "nonzero offsets", "symmetric weights")
        has_bias = "scale_bias" in tensors.given
        bias = tensors.floats("scale_bias", n=n, parts=None) if has_bias else None
        return _Matrix(stored, scale, compensation=bias)

    return _convert(experts, read, group_size)


class _Tensors:
    """One expert's tensors, which remembers the ones that nobody has read."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {name: value for name, value in given.items() if value is not None}
        self.unread = set(self.given)

    def take(self, name: str) -> np.ndarray:
        if name not in self.given:
            raise missing(name, f"that key in each expert, which has {sorted(self.given)}")
        self.unread.discard(name)
        value = self.given[name]
        if hasattr(value, "detach"):  # torch cannot hand NumPy a bfloat16
            value = (value.float() if value.is_floating_point() else value).detach().cpu()
        values = arguments.known(arguments.raw_array(name, value))
        require(values is not None, name, "a traced value", "an array: convert outside jit")
        return np.asarray(values)

    def floats(self, name: str, **axes: Any) -> np.ndarray:
        values = self.take(name)
        arguments.shape(name, values, **axes)
        return np.asarray(arguments.factors(name, values))

    def integers(self, name: str, **axes: Any) -> np.ndarray:
        values = self.take(name)
        require(values.dtype.kind in "iu", name, f"dtype {values.dtype}", "an integer type")
        arguments.shape(name, values, **axes)
        return values

    def words(self, name: str, **axes: Any) -> np.ndarray:
        values = self.integers(name, **axes)
        require(values.itemsize == 4, name, f"dtype {values.dtype}", "int32 words of 4-bit values")
        return values

    def groups(self, name: str, k: int) -> np.ndarray | None:
        index = self.integers(name, k=k) if name in self.given else None
        return None if index is None or (index == -1).all() else index  # -1 means unset


def _other_compressed_format(tensors: _Tensors) -> str | None:
    if {"weight_global_scale", "weight_scale_2"} & set(tensors.given):
        return "NVFP4 weights, which have a global scale"
    if "weight_packed" in tensors.given:
        floats = tensors.take("weight_packed").dtype == np.uint8
        return "4-bit floats (MXFP4 or NVFP4), packed in bytes" if floats else None
    return "unpacked weights (FP8, int8 or floats)" if "weight" in tensors.given else None


def _nibbles(words: np.ndarray) -> np.ndarray:
    """[rows, c] words as [rows, 8c] values in 0..15, lowest bits first."""
    octets = np.ascontiguousarray(words, words.dtype.newbyteorder("<")).view(np.uint8)
    return np.stack([octets & 15, octets >> 4], -1).reshape(len(words), -1).astype(np.int8)


def _convert(experts: Any, read: Callable[[_Tensors], _Matrix], group_size: Any) -> Int4Weights:
    experts = arguments.items("experts", experts, Mapping, "a list of each expert's tensors")
    words, scales, offsets, shapes = [], [], [], set()
    for given in experts:
        tensors = _Tensors(given)
        matrix = read(tensors)
        if "bias" in tensors.unread:  # packers add one of zeros to layers that had none
            advice = "move it to expert_layer's up_bias or down_bias, or add it to the product"
            expected = f"zeros, since the weights cannot hold a bias: {advice}"
            require(not tensors.take("bias").any(), "experts", "a nonzero bias", expected)
        known = "a checkpoint with only this format's tensors; dropping others may change results"
        require(not tensors.unread, "experts", sorted(tensors.unread), known)
        _require_equal_groups(matrix, group_size)
        _require_plain_compensation(matrix)
        shapes.add((len(matrix.integers), *matrix.scale.shape))
        require(len(shapes) == 1, "experts", f"(k, groups, n) of {sorted(shapes)}", "one shape")
        words.append(int4.pack(jnp.asarray(matrix.integers)))
        scales.append(matrix.scale)
        offsets.append(matrix.scale * -np.float32(matrix.zero))
    offset = jnp.asarray(np.stack(offsets)) if any(x.any() for x in offsets) else None
    return Int4Weights(jnp.stack(words), jnp.asarray(np.stack(scales)), offset)


def _require_equal_groups(matrix: _Matrix, group_size: Any) -> None:
    k, groups = len(matrix.integers), len(matrix.scale)
    got, equal = f"{groups} scale groups over k = {k}", "equal groups; a short one cannot be held"
    require(k and groups and k % groups == 0, "experts", got, equal)
    size = k // groups
    if matrix.group_index is not None:
        require(
            (matrix.group_index == np.arange(k) // size).all(),
            "experts",
            "a g_idx that is not equal runs of rows",
            "a checkpoint made without activation order (desc_act), which would need each "
            "expert's input permuted; these weights are wrong without their g_idx",
        )
    if group_size is not None:
        stated = arguments.static_int("group_size", group_size, -1)  # -1 is one group in all
        agrees = size == (k if stated == -1 else min(stated, k))
        require(agrees, "group_size", f"{stated} for {got}", equal)
    elif groups > 1 and matrix.group_index is None and size & (size - 1):
        raise missing("group_size", f"the checkpoint's, since {got} may hide a short last one")


def _require_plain_compensation(matrix: _Matrix) -> None:
    """CANN adds the stored bias literally, so any other than the weights' own changes results."""
    if matrix.compensation is None or not matrix.compensation.any():  # zeros are a placeholder
        return
    groups = matrix.integers.reshape(len(matrix.scale), -1, matrix.scale.shape[1])
    own = 8 * (groups.sum(1) * matrix.scale).sum(0)
    # It may have been summed from bfloat16 weights, each rounded twice, and our scales to float16.
    slack = 8 * (np.abs(groups).sum(1) * (np.abs(matrix.scale) * 2.0**-7 + 2.0**-24)).sum(0)
    error = np.abs(matrix.compensation.sum(1) - own)
    expected = "8 times each column's sum of weights; is a scale missing, or another matrix's?"
    require(not (error > slack).any(), "scale_bias", f"sums up to {error.max():.3g} off", expected)
