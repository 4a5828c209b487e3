"""Assertions and harnesses that the operators' suites share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

from jaxaclnn import AclnnError


def f64(x):
    return np.asarray(x).astype(np.float64)


def assert_close(got, want, tolerance=1e-5):
    """Every entry within `tolerance` of the largest finite one wanted; NaN in the same places."""
    got, want = f64(got), f64(want)
    assert got.shape == want.shape
    size = np.abs(want[np.isfinite(want)]).max(initial=0)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * max(size, 1))


def assert_trees_close(got, want, tolerance=1e-5):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, tolerance)


def assert_same_bits(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(a.view(f"u{a.itemsize}"), b.view(f"u{b.itemsize}"))


@contextlib.contextmanager
def refused(name, code=161002):
    """Expects an `AclnnError` that names the argument, what came and what is expected."""
    with pytest.raises(AclnnError, match=rf"(?s)^{name}(\.\w+)?: got .+, expected .+") as caught:
        yield
    assert caught.value.code == code


def mesh(**sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes))


def on_ranks(function, world):
    """Runs `function` on `world` devices along "ranks"; every array has a leading rank axis."""

    def one_rank(*args):
        result = function(*jax.tree.map(lambda x: x[0], args))
        return jax.tree.map(lambda x: x[None], result)

    spec = P("ranks")
    return jax.jit(jax.shard_map(one_rank, mesh=mesh(ranks=world), in_specs=spec, out_specs=spec))


def stack(examples):
    return jax.tree.map(lambda *xs: np.stack(xs), *examples)


def _exported(function, batch):
    first = jax.tree.map(lambda x: x[0], batch)
    stored = jax.export.export(jax.jit(function))(*first).serialize()
    return jax.lax.map(lambda args: jax.export.deserialize(stored).call(*args), batch)


def _with_x64(function, batch):
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda x: x.astype(np.int64) if x.dtype == np.int32 else x, batch)
        return jax.jit(lambda batch: jax.lax.map(lambda args: function(*args), batch))(wide)


TRANSFORMATIONS = {
    "vmap": lambda f, batch: jax.jit(jax.vmap(f))(*batch),
    "scan_checkpoint": lambda f, batch: jax.lax.map(lambda args: jax.checkpoint(f)(*args), batch),
    "shard_map": lambda f, batch: on_ranks(f, len(jax.tree.leaves(batch)[0]))(*batch),
    "export": _exported,
    "x64": _with_x64,
}


def assert_transforms(name, function, examples, wanted, tolerance=1e-5):
    """Checks that `function`, transformed, gives `wanted[i]` for the arrays `examples[i]`."""
    got = TRANSFORMATIONS[name](function, stack(examples))
    assert all(x.dtype != jnp.float64 for x in jax.tree.leaves(got))
    assert_trees_close(got, stack(wanted), tolerance)


def scratch_bytes(function, *shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
