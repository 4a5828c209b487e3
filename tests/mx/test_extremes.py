"""Which blocks take the slow, exact way, and what finding them reads."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxaclnn import mx_matmul_add
from jaxaclnn.mx import extremes, reference
from tests.mx import oracle
from tests.mx.oracle import E5M2


def operands(rng, extreme=()):
    """35 blocks, the last one short, with blocks of zeros here and there."""
    a, b = rng.standard_normal((2, 1100, 4))
    a[32:64] = b[1090:] = a[1024:, 1] = 0
    for block in extreme:
        a[32 * block : 32 * block + 32, 0] *= 2.0**-123
    return oracle.quantize(a * 10), oracle.quantize(b * 1e-10, E5M2)


@pytest.mark.parametrize("cheap_loops", [False, True])
@pytest.mark.parametrize("extreme", [(), (0, 2, 16, 17, 33, 34)])
def test_only_extreme_blocks_take_the_slow_way(cheap_loops, extreme, monkeypatch, rng):
    monkeypatch.setattr(extremes, "add_block", lambda _, __, j, total: total.at[j].add(1))
    lhs, rhs = jax.tree.map(jnp.asarray, operands(rng, extreme))
    visits = extremes.exactly(lambda *_: jnp.zeros(35), None, lhs, rhs, cheap_loops=cheap_loops)
    np.testing.assert_array_equal(visits, np.isin(np.arange(35), extreme))


def test_elements_are_read_only_around_codes_that_look_extreme(monkeypatch, rng):
    rows_read, judge = [], extremes.by_elements

    def spy(lhs, rhs):
        jax.debug.callback(lambda: rows_read.append(lhs.shape[0]))
        return judge(lhs, rhs)

    monkeypatch.setattr(extremes, "by_elements", spy)
    x = rng.standard_normal((4096, 4))
    for zero_rows, want in [(0, []), (100, [512]), (600, [512, 512])]:
        x[len(x) - zero_rows :] = 0
        lhs = jax.tree.map(jnp.asarray, oracle.quantize(x))
        rows_read.clear()
        extremes.exactly(lambda *_: jnp.zeros((4, 4)), None, lhs, lhs, cheap_loops=True)
        jax.effects_barrier()
        assert rows_read == want


def test_an_extreme_block_of_a_result_that_takes_several_strips(monkeypatch, rng):
    monkeypatch.setattr(reference, "_LARGEST_TERM", 1500)
    sides = (1100, -120), (3, 120)
    lhs, rhs = (oracle.quantize(rng.standard_normal((40, n)) * 2.0**e) for n, e in sides)
    acc = rng.standard_normal((1100, 3), "f4")
    oracle.assert_product(mx_matmul_add(acc, lhs, rhs, implementation="xla"), acc, lhs, rhs)
