"""aclnnQuantBatchMatmulInplaceAdd."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxaclnn.core import arguments
from jaxaclnn.core.arguments import ArrayInput
from jaxaclnn.core.export import names_symbolic_sizes
from jaxaclnn.core.numerics import ceil_div
from jaxaclnn.errors import invalid, require
from jaxaclnn.mx import api, backends, vjp
from jaxaclnn.mx.format import BLOCK, ELEMENT_TYPES, MXArray, scale_codes
from jaxaclnn.vendor import scale_pairs
from jaxaclnn.vendor.advice import advice


@names_symbolic_sizes
def quant_batch_matmul_inplace_add(
    x1: ArrayInput,
    x2: ArrayInput,
    x1_scale: ArrayInput,
    x2_scale: ArrayInput,
    y: ArrayInput,
    *,
    transpose_x1: bool = True,
    transpose_x2: bool = False,
    group_size: int = BLOCK,
    strict: bool = False,
    implementation: backends.Implementation = None,
) -> jax.Array:
    """`y + x1.T @ x2` in MXFP8, with CANN's arguments. Donate `y` to have it updated in place.

    Despite the name there is no batch axis. m or n may be 0, but not k.

    Args:
        x1: [k, m] in float8_e4m3fn or float8_e5m2.
        x2: [k, n] in either type.
        x1_scale: [ceil(k / 64), m, 2] in float8_e8m0fnu, or its codes as uint8; see
            `paired_scales`. An unused last slot is ignored, whatever it holds.
        x2_scale: likewise, [ceil(k / 64), n, 2].
        y: float32 [m, n].
        transpose_x1: True, with `transpose_x2` False; they describe the shapes above.
        group_size: gK | gN << 16 | gM << 32, which must come to gK = 32 and gM = gN = 1. A zero
            field is inferred from the shapes, which for gK works only if 64 divides k.
        strict: accepted for uniformity; CANN sets no size limits here.
        implementation: as in `jaxaclnn.mx_matmul_add`.

    Examples:
        >>> x = jaxaclnn.mx_quantize(jnp.full((70, 1), 2.0))
        >>> scales = aclnn.paired_scales(x)
        >>> operands = x.elements, x.elements, scales, scales
        >>> aclnn.quant_batch_matmul_inplace_add(*operands, [[1.0]]).item()
        281.0
    """
    for name, tensor in dict(x1=x1, x2=x2, x1_scale=x1_scale, x2_scale=x2_scale, y=y).items():
        arguments.raw_array(name, tensor)  # a missing tensor outranks every other fault
    for name, given, only in (("x1", transpose_x1, True), ("x2", transpose_x2, False)):
        flag, expected = f"transpose_{name}", f"{only}, with {name} transposed so that k is first"
        require(arguments.static_bool(flag, given) == only, flag, given, expected)
    arguments.static_bool("strict", strict)
    if isinstance(group_size, list | tuple):
        raise invalid("group_size", group_size, "one integer, 32, which stands for [1, 1, 32]")
    lhs = _operand("x1", x1, x1_scale, None)
    k, m = lhs.shape
    rhs = _operand("x2", x2, x2_scale, k)
    y = arguments.array("y", y, (jnp.float32,))
    arguments.shape("y", y, m=m, n=rhs.shape[1])
    _check_group_size(arguments.static_int("group_size", group_size), k)
    request = backends.request("quant_batch_matmul_inplace_add", implementation)
    return vjp.matmul_add(request, y, lhs, rhs)


def paired_scales(x: MXArray) -> jax.Array:
    """The scales of an `MXArray` [k, m] in CANN's layout: float8_e8m0fnu [ceil(k / 64), m, 2].

    Entry [p, column, h] serves block 2p + h. An unused last slot gets code 0.
    """
    pairs = scale_pairs.paired(api.checked_operand("x", x).scales)
    return lax.bitcast_convert_type(pairs, jnp.float8_e8m0fnu)


def _operand(name: str, elements: Any, scales: Any, k: int | None) -> MXArray:
    elements = arguments.array(name, elements, ELEMENT_TYPES)
    arguments.shape(name, elements, k=k, columns=None)
    k, columns = elements.shape
    require(k, name, f"shape {elements.shape}", "k of at least 1")
    with advice("code c stands for 2^(c - 127), so a scale's value cannot be cast to uint8"):
        codes = scale_codes(f"{name}_scale", scales)
    if name == "x1" and codes.shape == (k, ceil_div(columns, 64), 2) != (
        ceil_div(k, 64),
        columns,
        2,
    ):
        expected = "[k, m], with scales [k / 64, m, 2]: the stored arrays, not transposed views"
        raise invalid(name, f"shape {elements.shape} with scales {codes.shape}", expected)
    with advice("the layout of paired_scales, which a plain reshape does not give"):
        arguments.shape(f"{name}_scale", codes, k_over_64=ceil_div(k, 64), columns=columns, pair=2)
    return MXArray(elements, scale_pairs.unpaired(codes, ceil_div(k, BLOCK)))


def _check_group_size(group_size: int, k: int) -> None:
    g_k, g_n, g_m = ((group_size >> shift) & 0xFFFF for shift in (0, 16, 32))
    valid = g_m <= 1 and g_n <= 1 and (g_k == BLOCK or (g_k == 0 and k % 64 == 0))
    got = f"{group_size} (gM {g_m}, gN {g_n}, gK {g_k}) with k = {k}"
    require(valid, "group_size", got, "32; gM and gN may be 1, and gK may be 0 if 64 divides k")
