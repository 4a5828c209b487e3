"""Paged attention through the GPU's compiler, with no implementation named."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

from benchmarks import compilers
from benchmarks.paged import shapes
from benchmarks.static import ptx
from jaxaclnn import paged_attention, write_pages
from tests.compiled import programs

SLOPES = np.ones(32, "f4")
EVERY_OPTION = {"alibi_slopes": SLOPES, "sinks": SLOPES, "logit_softcap": 30.0}
EVERY_OPTION |= {"key_scale": 2.0, "value_scale": 3.0, "local_window_size": 1000}


def compiled_kernel(call, **options):
    (kernel,) = ptx.kernels(functools.partial(paged_attention, **options), *shapes(**call))
    assert kernel.name == "jaxaclnn_paged_attention"
    return kernel


@pytest.mark.parametrize(
    ("call", "options"),
    [
        pytest.param({}, {}, marks=pytest.mark.sampled),
        ({"tokens": 8192, "sequences": 256, "cache": jnp.float8_e4m3fn}, EVERY_OPTION),
        ({"sizes": (64, 64), "heads": (16, 8), "dtype": jnp.float16}, {}),
        ({"sizes": (96, 96), "heads": (28, 4), "page_size": 8}, {}),
        ({"sizes": (192, 128), "heads": (128, 128), "page_size": 256}, {}),
        ({"sizes": (64, 32), "cache": jnp.float8_e5m2, "page_size": 1000}, {}),
    ],
    ids=lambda x: " ".join(x),
)
def test_two_blocks_fit_a_multiprocessor_and_nothing_spills(call, options):
    kernel = compiled_kernel(call, **options)
    assert (kernel.spill_bytes, kernel.warnings) == (0, ())
    assert 2 * (kernel.shared_bytes + 1024) <= compilers.GPUS["h100"][3] + 1024


@pytest.mark.parametrize("cache", [jnp.bfloat16, jnp.float8_e4m3fn])
def test_heads_of_256_spill_a_few_words_at_most(cache):
    kernel = compiled_kernel({"sizes": (256, 256), "heads": (16, 8), "cache": cache})
    assert kernel.spill_bytes <= 128 and all("spilled" in x for x in kernel.warnings)


def step(q, keys, values, table, offsets, lengths):
    keys = write_pages(keys, q[:, ::4], table, offsets, lengths)
    return keys, paged_attention(q, keys, values, table, offsets, lengths)


@pytest.mark.sampled
@pytest.mark.parametrize("tokens", [8, 2048])
def test_a_step_neither_copies_the_cache_nor_waits_for_the_host(tokens):
    arrays = shapes(tokens=tokens)
    with jax.enable_x64(tokens == 8):
        program = compilers.compile_for("h100", step, *arrays, donate_argnums=1)
    assert compilers.kernels_in(program) == {"paged_attention"}
    assert program.memory_analysis().temp_size_in_bytes < arrays[1].size / 8
    assert not re.search(r" (while|conditional)\(", program.as_text())


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_key_heads_split_over_four_gpus_need_no_communication(axes):
    mesh = programs.mesh_of("h100", axes, heads=4)
    specs = P(None, "heads"), *[P(None, None, "heads")] * 2, *[P()] * 3
    arrays = [
        x.update(sharding=jax.NamedSharding(mesh, spec))
        for x, spec in zip(shapes(), specs, strict=True)
    ]
    program = jax.jit(paged_attention).lower(*arrays).compile()
    assert compilers.kernels_in(program) == {"paged_attention"}
    assert not re.search("all-gather|all-reduce", program.as_text())
