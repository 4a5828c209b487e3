"""The instruction sets that the CPU kernels are built for."""

import os
import platform
import sys
from typing import NamedTuple

from jaxaclnn.dispatch import chips
from jaxaclnn.ffi.build import Unavailable


class Variant(NamedTuple):
    """Its flags are explicit, so a library in a shared cache suits any processor that picks it."""

    name: str
    features: frozenset[str]  # as Linux names them
    flags: tuple[str, ...]


_AVX2 = frozenset({"avx2", "fma", "f16c"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}


def _x86(name: str, features: frozenset[str], *definitions: str) -> Variant:
    flags = [f"-m{feature.replace('_', '')}" for feature in sorted(features)]
    return Variant(name, features, (*flags, *(f"-DJAXACLNN_{x}" for x in definitions)))


# From the fastest.
VARIANTS = {
    variant.name: variant
    for variant in (
        _x86("avx512_bf16", _AVX512 | {"avx512_bf16"}, "VECTOR_BYTES=64", "BF16"),
        _x86("avx512", _AVX512, "VECTOR_BYTES=64"),
        _x86("avx2", _AVX2, "VECTOR_BYTES=32"),
        Variant(
            "neon",
            frozenset({"asimddp"}),
            ("-march=armv8.2-a+dotprod", "-DJAXACLNN_VECTOR_BYTES=16"),
        ),
    )
}
_ON_MACOS = {"feat_dotprod": "asimddp"}


def supported() -> list[Variant]:
    """Those that this processor can run, from the fastest."""
    present = {_ON_MACOS.get(feature, feature) for feature in chips.cpu_features()}
    return [variant for variant in VARIANTS.values() if variant.features <= present]


def chosen() -> Variant:
    """The one that `JAXACLNN_CPU_VARIANT` names, or else the fastest."""
    usable = {variant.name: variant for variant in supported()}
    if not usable:
        raise Unavailable(
            "the kernels need Linux or macOS, and AVX2 or NEON with dot products; "
            f"this is {sys.platform} on {platform.machine()} without them"
        )
    name = os.environ.get("JAXACLNN_CPU_VARIANT", "").strip() or next(iter(usable))
    if name not in usable:
        runs = " and ".join(map(repr, usable))
        raise Unavailable(f"JAXACLNN_CPU_VARIANT is {name!r}, and this processor runs {runs}")
    return usable[name]
