"""Splits pairs of bytes: the one step of the kernel that the interpreter runs in another form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from jaxaclnn.core import compat

# For `prmt`, a digit for each byte of the result: a register holds two pairs, as bytes 0 to 3.
_SELECTORS = 0x20, 0x31


def byte_of(pairs: jax.Array, which: int, *, interpret: bool) -> jax.Array:
    """The low (0) or high (1) bytes of uint16 `pairs` in `wgmma`'s layout.

    Shifting and narrowing compiles to three or four instructions a register, where one will do.
    """
    if interpret:
        return (pairs >> 8 * which).astype(jnp.uint8)
    layout = plgpu.Layout.WGMMA

    def pick(register: Any) -> Any:
        word = mosaic.utils.bitcast(register, ir.IntegerType.get_signless(32))
        picked = mosaic.utils.prmt(word, word, mosaic.c(_SELECTORS[which], word.type))
        byte = ir.IntegerType.get_signless(8)
        four = mosaic.utils.bitcast(picked, ir.VectorType.get((4,), byte))
        return mosaic.utils.vector_slice(four, slice(0, 2))

    result = plgpu.ShapeDtypeStruct(pairs.shape, np.dtype(np.uint8), layout)

    @plgpu.inline_mgpu(arg_types=(layout,), return_type=result)
    def pick_all(_: Any, source: Any) -> Any:
        registers = np.vectorize(pick, otypes=[object])(source.registers)
        return compat.array_in_registers(registers, source.layout, is_signed=False)

    return pick_all(pairs)
