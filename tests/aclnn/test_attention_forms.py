"""The forms that CANN tells apart by the lengths, which mean the same when those are traced."""

import functools

import jax
import numpy as np
import pytest
from jax.experimental import checkify

from jaxaclnn.aclnn import flash_attention_varlen_score_v2 as forward
from tests.aclnn.attention_oracle import vendor
from tests.aclnn.test_attention import assert_matches, compiled, ends
from tests.attention.harness import SMALL_TILES, column, each_backend_with_tables
from tests.attention.oracle import draw
from tests.support import assert_close, stack

ROWS = (6, 6)
# The lengths that make a [4, 4] mask packed, and shared.
MASK_FORMS = ends([2, 2], [2, 2]), ends([1, 3], [3, 1]), ends([4, 2], [2, 4])
# For a bias of N * entries, those that make it one for each key, and for each pair.
BIAS_FORMS = {
    4: (ends([2, 3], [3, 1]), ends([2, 1], [1, 2])),
    # With an entry for all six keys, spare ones too, it is the first only if nothing else fits.
    6: (ends([2, 3], [3, 3]), ends([2, 1], [2, 2]), ends([2, 2], [2, 3]), ends([1, 1], [4, 2])),
}


def check(backend, rng, forms, tables, **options):
    """One program serves every form, and gives what known lengths give."""
    for lengths in forms:
        sizes = (np.diff(x, prepend=0).tolist() for x in lengths.values())
        arrays = draw(rng, *sizes, heads=(2, 1), rows=ROWS)
        want = vendor(*arrays, **lengths, **tables, **options)
        assert_matches(compiled(backend, **options)(arrays, lengths | tables), want)
        if backend == "reference":
            known = forward(*arrays[:3], **lengths, **tables, **options, implementation=backend)
            assert_close(known.attention_out, want.out)


@each_backend_with_tables
@pytest.mark.sampled
def test_a_mask_is_packed_or_shared(backend, rng):
    check(backend, rng, MASK_FORMS, {"atten_mask": rng.random((4, 4)) < 0.4}, sparse_mode=1)


@each_backend_with_tables
@pytest.mark.costly
@pytest.mark.parametrize("entries", BIAS_FORMS)
@pytest.mark.beyond_ascend("compressed table")
def test_a_flat_bias_is_for_each_key_or_each_pair(backend, entries, rng):
    check(backend, rng, BIAS_FORMS[entries], {"real_shift": rng.standard_normal(2 * entries, "f4")})


def test_each_example_of_a_vmap_has_its_own_forms(rng):
    tables = {"atten_mask": np.eye(2, 4, 1, bool), "real_shift": rng.standard_normal(8, "f4")}
    forms = ends([1, 1], [3, 1]), ends([0, 2], [4, 2])  # packed and per key; shared and full
    arrays = draw(rng, [6], heads=(2, 1))
    attend = functools.partial(forward, *arrays[:3], **tables, implementation=SMALL_TILES)
    got = jax.jit(jax.vmap(attend))(**stack(forms)).attention_out
    assert_close(got, [vendor(*arrays, **lengths, **tables).out for lengths in forms])


@pytest.mark.parametrize("traced", [False, True])
def test_worked_masks_of_each_shape(traced):
    flat, values = column([0] * 6), column([1, 2, 3, 4, 5, 6])
    hidden = np.arange(36).reshape(6, 6) % 6 == 1

    def attend(mask):
        def call(lengths):
            options = {"atten_mask": mask, "sparse_mode": 1, "implementation": "reference"}
            return forward(flat, flat, values, **lengths, **options).attention_out

        if not traced:
            return call(MASK_FORMS[0]).ravel().tolist()
        error, out = jax.jit(checkify.checkify(call))(MASK_FORMS[0])
        error.throw()
        return out.ravel().tolist()

    assert attend(hidden) == attend(hidden[:4, :4]) == [1, 1, 3.5, 3.5, 0, 0]
    assert attend(hidden[:2, :2]) == attend(hidden[None, None, :4, :4]) == [1, 1, 3, 3, 0, 0]
