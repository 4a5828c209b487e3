"""The chips that the Pallas kernels serve, as the dispatch asks about them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jaxaclnn.core import compat
from jaxaclnn.dispatch import Hardware, chips
from jaxaclnn.dispatch.chips import Chip

# Room for the barriers, where a kernel does not count them itself.
HOPPER_BUFFER_BYTES = chips.SHARED_BYTES - 1024

compat.settle_jit_cache_key()


def _hardware(
    name: str, platform: str, needs: str, serves: Callable[[Chip], bool], interpreted_as: Chip
) -> Hardware:
    def refusal(chip: Chip) -> str | None:
        elsewhere = (
            f"it needs {needs}, and the call is being traced for {chip.kind}; "
            f"'{name}_interpret' runs the same kernel anywhere, slowly"
        )
        return compat.kernel_refusal() or (None if serves(chip) else elsewhere)

    return Hardware((platform,), serves, refusal, interpreted_as)


TPU = _hardware("pallas_tpu", "tpu", "a TPU v5e, v5p, v6e or 7x", lambda x: x.is_tpu, chips.V5E)
HOPPER = _hardware("pallas_gpu", "cuda", "a Hopper GPU", lambda x: x.is_hopper, chips.H100)


def _absent_gpu(chip: Chip) -> str | None:
    assumed = compat.mosaic_capability() or chip.gpu.capability
    if chip.gpu.capability < chips.HOPPER_CAPABILITY <= assumed:
        return f"Mosaic GPU compiles for {chip.kind} only where that is JAX's default device"
    return None


AMPERE = dataclasses.replace(
    _hardware("pallas_ampere", "cuda", "an NVIDIA GPU since sm_80", lambda x: x.is_gpu, chips.A100),
    serves=lambda x: x.is_gpu and not x.is_hopper,  # which runs them only if they are named
    compiler_refusal=_absent_gpu,
)
# What turns a back end for Hopper into one of the other family. A program for those GPUs is
# exported as XLA, which needs no safety check disabled.
AS_AMPERE: dict[str, Any] = {
    "name": "pallas_ampere",
    "hardware": AMPERE,
    "exported_only_if_named": lambda *_: True,
}
