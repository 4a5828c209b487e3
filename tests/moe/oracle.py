"""The grouped matmul in NumPy float64, and int4 packing written from its definition."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxaclnn import Fp4Weights, Fp8Weights, Int4Weights, Int8Weights, LowRank
from tests.support import f64

FORMATS = "int4", "int8", "mxfp4", "nvfp4", "fp8"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def pack(integers):
    nibbles = (np.asarray(integers).astype(np.int64) % 16).reshape(*np.shape(integers)[:-1], -1, 8)
    return (nibbles * 16 ** np.arange(8)).sum(-1).astype(np.uint32).view(np.int32)


def draw_fp4(rng, kind, shape):
    """MXFP4 or NVFP4 weights of any n, and their real values."""
    (e, k, n), size = shape, 32 if kind == "mxfp4" else 16
    codes = rng.integers(0, 16, (e, k, n + -n % 8))
    if kind == "mxfp4":
        scale = (2.0 ** rng.integers(-4, 2, (e, k // size, n))).astype(jnp.float8_e8m0fnu)
        factor = None
    else:
        scale = rng.uniform(10, 448, (e, k // size, n)).astype(jnp.float8_e4m3fn)
        factor = rng.uniform(1e-3, 3e-3, (e, 1, n)).astype("f4")
    real = E2M1[codes[..., :n]] * np.repeat(f64(scale), size, 1)
    return Fp4Weights(pack(codes), scale, factor), real if factor is None else real * f64(factor)


def draw_fp8(rng, shape, size=128, scale_type="f4"):
    """With groups of `size` rows, of which the last may be short."""
    e, k, n = shape
    values = np.clip(60 * rng.standard_normal(shape), -448, 448).astype(jnp.float8_e4m3fn)
    scale = rng.uniform(0.004, 0.03, (e, -(-k // size), n)).astype(scale_type)
    real = f64(values) * np.repeat(f64(scale), size, 1)[:, :k]
    return Fp8Weights(values.view("u1"), scale), real


def draw_weights(rng, kind, shape, groups=1, offset=False):
    """Weights of a kind (one of `FORMATS`, or a float type), and their real values."""
    if kind in ("mxfp4", "nvfp4"):
        return draw_fp4(rng, kind, shape)
    if kind == "fp8":
        return draw_fp8(rng, shape)
    if kind not in ("int4", "int8"):
        weights = rng.standard_normal(shape).astype(kind)
        return weights, f64(weights)
    half = 8 if kind == "int4" else 128
    integers = rng.integers(-half, half, shape)
    scale, shift = rng.standard_normal((2, shape[0], groups, shape[2])).astype("f4")
    real = integers * np.repeat(f64(scale), shape[1] // groups, 1)
    if offset:
        real += np.repeat(f64(shift), shape[1] // groups, 1)
    if kind == "int4":
        return Int4Weights.from_packed(pack(integers), scale, shift if offset else None), real
    return Int8Weights.from_values(integers.astype("i1"), scale, shift if offset else None), real


def with_adapter(rng, base, rank, dtype="f4", size=1.0):
    """A `LowRank` whose product has entries of about `size`."""
    e, k, n = base.shape
    a, b = rng.standard_normal((e, k, rank)), rng.standard_normal((e, rank, n))
    return LowRank(base, (a / max(rank, 1) ** 0.5).astype(dtype), (size * b).astype(dtype))


def among_nan(weights, number=1):
    """A stack of three layers. All but that `number` hold NaN, and other integers."""

    def stacked(part):
        part = np.asarray(part)
        other = ~part if part.dtype.kind in "iu" else np.full_like(part, np.nan)
        return np.stack([part if layer == number else other for layer in range(3)])

    return jax.tree.map(stacked, weights)


def draw_rows(rng, kind, shape):
    if kind in ("int4", "int8", "mxfp4", "nvfp4"):
        return rng.integers(-128, 128, shape).astype("i1")
    return rng.standard_normal(shape).astype(kind)


def draw_routing(rng, sizes, rows, tokens):
    """row_index with strays and repeats, x_scale and routing weights; NaN on rows of padding."""
    factors = rng.standard_normal((2, rows)).astype("f4")
    factors[:, len(experts_of_rows(sizes, rows)) :] = np.nan
    return rng.integers(-2, tokens + 2, rows), *factors


def experts_of_rows(sizes, rows):
    return np.repeat(np.arange(len(sizes)), np.clip(sizes, 0, rows))[:rows]


def matmul(x, real, sizes, x_scale=None):
    out = np.zeros((len(x), real.shape[2]))
    for i, expert in enumerate(experts_of_rows(sizes, len(x))):
        out[i] = f64(x[i]) @ real[expert] * (1 if x_scale is None else x_scale[i])
    return out


def finalize(x, real, sizes, row_index, num_rows, x_scale, routing_weights):
    rows, out = matmul(x, real, sizes, x_scale), np.zeros((num_rows, real.shape[2]))
    for i in range(len(experts_of_rows(sizes, len(x)))):
        if 0 <= row_index[i] < num_rows:
            out[row_index[i]] += rows[i] * routing_weights[i]
    return out


def finalize_gradients(x, real, sizes, row_index, x_scale, routing_weights, d_out):
    """Those of x, the weights, x_scale and the routing weights."""
    grads = dx, dw, d_scale, d_routing = [np.zeros(a.shape) for a in (x, real, x_scale, x_scale)]
    for i, expert in enumerate(experts_of_rows(sizes, len(x))):
        if 0 <= row_index[i] < len(d_out):
            row, dy = f64(x[i]), f64(d_out[row_index[i]])
            dx[i] = real[expert] @ dy * x_scale[i] * routing_weights[i]
            dw[expert] += np.outer(row, dy) * x_scale[i] * routing_weights[i]
            d_scale[i] = row @ real[expert] @ dy * routing_weights[i]
            d_routing[i] = row @ real[expert] @ dy * x_scale[i]
    return grads
