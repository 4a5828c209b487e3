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


class Exact(np.ndarray):
    """An oracle's result that knows the error allowed beside it. Slices and sums of it do not."""

    allowed_error = None


def largest(x):
    return np.abs(x[np.isfinite(x)]).max(initial=0)


def beside_plain(exact, plain, dtype, *, times=2, terms=None):
    """`exact`, allowing so many `times` the error of `plain()`, the plain formula in `dtype`.

    On a few entries that formula can be right by luck, so one rounding of the largest is allowed
    too, or of the largest of the `terms` that cancel in it. Sums in float32 count as 32 roundings.
    """
    rounding = max(float(jnp.finfo(dtype).eps) / 2, 2.0**-19)
    least = rounding * largest(exact if terms is None else terms)
    exact = exact.view(Exact)
    exact.allowed_error = lambda: max(times * largest(f64(plain()) - f64(exact)), least)
    return exact


def assert_close(got, want, tolerance=1e-5):
    """Compares every entry, with NaN in the same places.

    The error may be what an `Exact` allows, and otherwise `tolerance` times the largest one wanted.
    """
    allowed = getattr(want, "allowed_error", None)
    got, want = f64(got), f64(want)
    assert got.shape == want.shape
    limit = allowed() if allowed else tolerance * largest(want)
    np.testing.assert_allclose(got, want, rtol=0, atol=limit)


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
    assert {len(x) for x in jax.tree.leaves(got)} == {len(wanted)}
    for i, want in enumerate(wanted):
        assert_trees_close([np.asarray(x)[i] for x in jax.tree.leaves(got)], want, tolerance)


def scratch_bytes(function, *shapes):
    return jax.jit(function).lower(*shapes).compile().memory_analysis().temp_size_in_bytes
