"""Launches a Mosaic TPU kernel, on the chip or in the interpreter."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxaclnn.core.transforms import vary, varying_axes


def launch(
    kernel: Callable[..., None],
    scalars: Sequence[Any],
    operands: Sequence[Any],
    *,
    name: str,
    out_shape: Any,
    grid: Sequence[Any],
    semantics: Sequence[Literal["parallel", "arbitrary"]],
    in_specs: Sequence[Any],
    out_specs: Any,
    scratch_shapes: Sequence[Any] = (),
    vmem_limit_bytes: int | None = None,
    interpret: bool,
    **options: Any,
) -> Any:
    """Runs `kernel(*scalars, *operands, *outputs, *scratch)`, with `scalars` prefetched to SMEM.

    It appears as jaxaclnn_`name` in profiles. `options` go to `pallas_call`.
    """
    scalars, operands = vary((scalars, operands))
    varying = jax.sharding.ManualAxisType(varying=varying_axes((scalars, operands)))

    def typed(x: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, manual_axis_type=varying)

    # The chip has no 64-bit numbers, and with x64 on every Python number would become one.
    with jax.enable_x64(False):
        return pl.pallas_call(
            kernel,
            name=f"jaxaclnn_{name}",
            out_shape=jax.tree.map(typed, out_shape),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                len(scalars), tuple(grid), list(in_specs), out_specs, list(scratch_shapes)
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=tuple(semantics), vmem_limit_bytes=vmem_limit_bytes
            ),
            interpret=interpret and _checking_interpreter(),
            **options,
        )(*scalars, *operands)


def _checking_interpreter() -> Any:
    return pltpu.InterpretParams(detect_races=True, uninitialized_memory="nan")
