"""How a chip is recognized, and which family of kernels a GPU gets."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

import jaxaclnn
from jaxaclnn import AmpereAttentionTiles, AmpereGroupedMatmulTiles
from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips, plans
from tests.support import refused
from tests.test_coverage import Chosen, grouped, mx, native, paged

pytestmark = pytest.mark.extended
KIB = 1024
each_operator = pytest.mark.parametrize("call", [native, paged, grouped, mx])
needs_kernels = pytest.mark.skipif(not compat.HAS_KERNELS, reason="an older jax is refused first")


def test_chips_under_their_other_names():
    assert chips.Chip("TPU7").tpu == chips.Chip("TPU7x").tpu != chips.V5E.tpu
    for name in ("NVIDIA H100 80GB HBM3 MIG 2g.20gb", "NVIDIA H100L-2-24C MIG 2g.24gb"):
        assert chips.Chip(name).is_hopper and chips.Chip(name).gpu.multiprocessors <= 32
    assert chips.Chip("NVIDIA H100XM-80C").is_hopper
    assert chips.Chip("GRID A100D-40C").gpu == chips.A100.gpu


@pytest.mark.parametrize(
    ("name", "capability", "shared_kib"),
    [
        ("NVIDIA A100-PCIE-40GB", (8, 0), 163),
        ("NVIDIA A10G", (8, 6), 99),
        ("NVIDIA RTX A6000", (8, 6), 99),
        ("NVIDIA GeForce RTX 3080 Ti", (8, 6), 99),
        ("NVIDIA L4", (8, 9), 99),
        ("NVIDIA L40S", (8, 9), 99),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), 99),
        ("NVIDIA GeForce RTX 4070 Laptop GPU", (8, 9), 99),
        ("NVIDIA GB200", (10, 0), 227),
        ("NVIDIA GeForce RTX 5090", (12, 0), 99),
    ],
)
def test_a_gpu_is_known_by_its_name(name, capability, shared_kib):
    chip = chips.Chip(name)
    assert chip.is_gpu and not chip.is_hopper
    assert (chip.gpu.capability, chip.gpu.shared_bytes) == (capability, shared_kib * KIB)


@pytest.mark.parametrize(
    ("name", "capability", "known"),
    [("Unheard of", "8.9", True), ("NVIDIA A100", "12.0", True), ("NVIDIA A100", "7.5", False)],
)
def test_a_devices_own_capability_comes_first(name, capability, known, monkeypatch):
    device = SimpleNamespace(device_kind=name, compute_capability=capability, core_count=7)
    monkeypatch.setattr(chips, "cuda_devices", lambda: [device])
    chip = chips.Chip(name)
    assert chip.is_gpu == known
    assert not known or (chip.gpu.shared_bytes, chip.gpu.multiprocessors) == (99 * KIB, 7)


@pytest.fixture
def choice_on(monkeypatch):
    """What a call gets in a process that has the named GPU, or else the `present` one."""

    def stop(choice):
        raise Chosen(choice)

    def choice_on(name, call, implementation=None, present=None):
        capability = chips.Chip(present or name).gpu.capability
        monkeypatch.setattr(compat, "mosaic_capability", lambda: capability)
        monkeypatch.setattr(chips, "traced_for", lambda *_: chips.Chip(name))
        jax.clear_caches()
        with pytest.raises(Chosen) as caught:
            call()(implementation=implementation)
        return caught.value.args[0]

    monkeypatch.setattr(plans, "record", stop)
    return choice_on


@needs_kernels
@each_operator
@pytest.mark.parametrize(
    ("name", "implementation", "backend"),
    [
        ("NVIDIA L4", None, "pallas_ampere"),
        ("NVIDIA B200", "pallas_gpu", "pallas_ampere"),
        ("NVIDIA H200", None, "pallas_gpu"),
        ("NVIDIA H200", "pallas_ampere", "pallas_ampere"),
        ("Tesla T4", None, "xla"),
    ],
)
def test_the_family_that_a_gpu_gets(call, name, implementation, backend, choice_on):
    assert choice_on(name, call, implementation).backend == backend


@needs_kernels
@pytest.mark.parametrize("listed", ["pallas_gpu", "pallas_ampere"])
def test_either_name_disables_them(listed, choice_on, monkeypatch):
    monkeypatch.setenv("JAXACLNN_DISABLE", listed)
    choice = choice_on("NVIDIA L4", native)
    assert choice.backend == "xla" and "JAXACLNN_DISABLE lists it" in choice.reason


@needs_kernels
def test_an_older_gpu_than_the_default_device_takes_xla(choice_on):
    on_a100 = functools.partial(choice_on, "NVIDIA A100", native, present="NVIDIA H200")
    choice, reason = on_a100(), "only where that is JAX's default device"
    assert choice.backend == "xla" and reason in choice.reason
    with pytest.raises(NotImplementedError, match=reason):
        on_a100("pallas_ampere")


@each_operator
def test_an_old_jax_takes_xla_and_the_version_is_named(call, choice_on, monkeypatch):
    monkeypatch.setattr(compat, "HAS_KERNELS", False)
    choice = choice_on("NVIDIA A100", call)
    assert choice.backend == "xla" and "needs jax 0.11.2" in choice.reason


@needs_kernels
def test_tiles_must_fit_the_chip_at_hand(choice_on):
    def call():
        return native(jnp.float16, widths=(256, 256))

    tiles = AmpereAttentionTiles(forward=(128, 64))
    assert choice_on("NVIDIA A100", call, tiles).backend == "pallas_ampere"
    with pytest.raises(jaxaclnn.AclnnError, match="128 KiB of shared memory, and there are 99"):
        choice_on("NVIDIA L4", call, tiles)


@pytest.mark.parametrize(
    ("tiles", "field", "value"),
    [
        (AmpereAttentionTiles, "forward", 64),
        (AmpereAttentionTiles, "query_gradient", (32, 32)),
        (AmpereAttentionTiles, "key_gradients", (64, 48)),
        (AmpereAttentionTiles, "stages", 1),
        (AmpereAttentionTiles, "blocks", 0),
        (AmpereGroupedMatmulTiles, "rows", 12),
        (AmpereGroupedMatmulTiles, "depth", 32),
        (AmpereGroupedMatmulTiles, "stages", 9),
    ],
)
def test_a_bad_tile_size_is_named(tiles, field, value):
    with refused(field):
        tiles(**{field: value})
