"""One expert's tensors as each format stores them, and its real weights [k, n].

They are written from the formats' descriptions. tests/peers has the makers' own packers.
"""

import jax.numpy as jnp
import numpy as np

from tests.moe.oracle import E2M1, pack
from tests.support import f64

E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu


def per_row(by_group, k, size):
    return np.repeat(f64(by_group), size, 0)[:k]


def padded_words(nibbles):
    return pack(np.pad(nibbles, ((0, 0), (0, -nibbles.shape[1] % 8))))


def draw_int4(rng, layout, k=48, n=16, size=16):
    groups = -(-k // size)
    u, z = rng.integers(0, 16, (k, n)), rng.integers(0, 16, (groups, n))
    scale = (0.1 + rng.random((groups, n))).astype("f2")
    if layout.startswith("compressed"):
        tensors = {"weight_packed": padded_words(u.T), "weight_scale": scale.T}
        tensors["weight_shape"] = [n, k]
        if layout == "compressed_asymmetric":
            tensors["weight_zero_point"] = padded_words(z).T
        else:
            z[:] = 8
    elif layout.startswith("gptq"):
        zeros = padded_words(z) - np.int32(0x11111111 * (layout == "gptq"))
        tensors = {"qweight": pack(u.T).T, "qzeros": zeros, "scales": scale}
        tensors["g_idx"] = np.arange(k) // size
    elif layout == "awq":
        order = (np.arange(n).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]]).ravel()
        tensors = {"qweight": pack(u[:, order]), "qzeros": pack(z[:, order]), "scales": scale}
    else:
        z[:], first = 8, rng.random((n, 1), "f4")
        weight = pack(u - 8).view("i1").T if layout == "ascend_packed" else (u - 8).astype("i1").T
        tensors = {"weight": weight, "weight_scale": first, "weight_scale_second": scale.T}
        widened = ((u - 8) * per_row(first.T * scale, k, size)).astype(jnp.bfloat16).astype("f4")
        parts = 8 * widened.T.reshape(n, 16, -1).sum(2)
        tensors |= {"weight_offset": 0 * first, "scale_bias": parts}
        scale = (first.T * scale).astype("f2")
    return tensors, (u - per_row(z, k, size)) * per_row(scale, k, size)


def draw_int8(rng, is_packed, k=42, n=13, size=16):
    """compressed-tensors', with zero points."""

    def words(values):
        octets = np.pad(values.astype(int) + 128, ((0, 0), (0, -values.shape[1] % 4)))
        return octets.astype("u1", order="C").view("i4")

    q, z = (rng.integers(-128, 128, (n, width), "i1") for width in (k, -(-k // size)))
    scale = (0.1 + rng.random(z.shape)).astype(jnp.bfloat16)
    tensors = {"weight": q, "weight_zero_point": z}
    if is_packed:
        tensors = {"weight_packed": words(q), "weight_zero_point": words(z.T).T}
        tensors["weight_shape"] = [n, k]
    real = (q.T - per_row(z.T, k, size)) * per_row(scale.T, k, size)
    return tensors | {"weight_scale": scale}, real


def draw_fp4(rng, maker, k=96, n=13):
    """The real weights are rounded as float32 arithmetic rounds each format's formula."""
    codes = rng.integers(0, 16, (n, k))
    octets = (codes[:, 0::2] + 16 * codes[:, 1::2]).astype("u1")
    if maker.endswith("nvfp4"):
        stored, whole = rng.uniform(1, 448, (n, k // 16)).astype(E4M3), np.float32(rng.random())
        if maker == "modelopt_nvfp4":
            tensors = {"weight": octets, "weight_scale_2": whole}
            scale = stored.astype("f4") * whole
        else:
            tensors = {"weight_packed": octets, "weight_global_scale": whole[None]}
            scale = stored.astype("f4") / whole
        real = E2M1[codes].astype("f4") * scale.repeat(16, 1)
        return tensors | {"weight_scale": stored}, real.T
    exponents = rng.integers(110, 140, (n, k // 32), "u1")
    tensors = {
        "gpt_oss": {"blocks": octets.reshape(n, -1, 16), "scales": exponents},
        "compressed_mxfp4": {"weight_packed": octets, "weight_scale": exponents},
        "deepseek_v4": {"weight": octets.view("i1"), "scale": exponents.view(E8M0)},
    }[maker]
    return tensors, (E2M1[codes] * 2.0 ** (f64(exponents).repeat(32, 1) - 127)).T


def draw_fp8(rng, name="weight_scale", block=(128, 128), dtype="f4", k=300, n=131):
    """`block` is in the configurations' order, outputs first."""
    values = np.clip(60 * rng.standard_normal((n, k)), -448, 448).astype(E4M3)
    scale = rng.uniform(0.004, 0.3, (-(-n // block[0]), -(-k // block[1]))).astype(dtype)
    of_each = scale.astype("f4")[np.arange(n)[:, None] // block[0], np.arange(k) // block[1]]
    return {"weight": values, name: scale}, (values.astype("f4") * of_each).T
