"""How the CPU kernels share XLA's threads."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from benchmarks import division
from jaxaclnn import grouped_matmul, varlen_attention
from tests.backends import cpu_params
from tests.support import assert_same_bits

pytestmark = [pytest.mark.extended, pytest.mark.parametrize("backend", cpu_params())]


def test_calls_of_two_libraries_from_many_threads_share_their_helpers(backend, rng):
    weights = rng.standard_normal((2, 256, 256), "f4") / 16

    @jax.jit
    def layers(x):
        def layer(_, x):
            x = grouped_matmul(x, weights, [40, 88], implementation=backend).reshape(128, 4, 64)
            return varlen_attention(x, x, x, [0, 128], implementation=backend).reshape(128, 256)

        return jax.lax.fori_loop(0, 20, layer, x)

    inputs = list(rng.standard_normal((8, 128, 256), "f4"))
    alone = [np.asarray(layers(x)) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        assert_same_bits(list(pool.map(lambda x: np.asarray(layers(x)), inputs * 5)), alone * 5)


@pytest.mark.parametrize("tokens", [1, 512])
def test_many_threads_would_share_a_step_evenly(backend, tokens):
    for label, bytes_read, run in division.cases(tokens):
        if tokens > 1 and "8,200" in label:  # seconds of arithmetic
            continue
        paths = dict(zip(division.THREADS, division.critical_paths(run), strict=True))
        bound = [x for n, x in paths.items() if bytes_read >= n * division.LEAST_BYTES]
        assert all(1 <= x + 1e-6 <= division.MOST_PATH for x in bound), (label, paths)
        assert bound or paths[8] == pytest.approx(8), label  # too little for a second thread
