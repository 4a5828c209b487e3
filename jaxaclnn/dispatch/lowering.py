"""The part of the choice that has to wait until a program is lowered.

Only then is it known which platform the program is for, whether it is being exported, and whether
XLA partitions it by itself, which it cannot do to a kernel.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, mlir

from jaxaclnn.core import compat
from jaxaclnn.core.batching import Call, jvp_by_some
from jaxaclnn.core.export import symbolic_shapes
from jaxaclnn.core.sharding import is_automatic, mesh_of, on_shard
from jaxaclnn.dispatch.backends import Hardware

NO_TANGENT = "it has no forward-mode derivative"
_where_possible = Call("jaxaclnn_where_possible")


class Paths(NamedTuple):
    """Where a kernel can run, and what happens elsewhere."""

    hardware: Hardware
    portable: Callable[..., Any]
    refusal: str | None  # if the kernel was asked for by name, how the error begins


def refusal(call: Any) -> str | None:
    """Why no kernel can run, if the mesh that is known while tracing already shows it."""
    mesh = mesh_of(call)
    if mesh.size > 1 and mesh.auto_axes and not (on_shard.value and is_automatic(call)):
        return (
            f"XLA cannot partition a kernel over the automatic mesh axes {mesh.auto_axes} here, "
            "and may gather its arrays; pass split=, make the axes explicit, or use jax.shard_map"
        )
    return None


def where_possible(paths: Paths, kernel: Callable[..., Any], *arrays: Any) -> Any:
    """`kernel(*arrays)` if the program can hold it, and otherwise `paths.portable(*arrays)`.

    The latter is traced only if it is needed, since that takes longer than compiling a CPU call.
    """
    if not paths.hardware.exportable and symbolic_shapes(arrays):  # only an export has those
        return paths.portable(*arrays)
    traced, shapes = jax.make_jaxpr(kernel, return_shape=True)(*arrays)
    leaves, tree = jax.tree.flatten(arrays)

    def flat_portable(*leaves: Any) -> list[Any]:
        return jax.tree.leaves(paths.portable(*jax.tree.unflatten(tree, leaves)))

    flat = paths._replace(portable=flat_portable)
    results = _where_possible.bind(*leaves, kernel=traced, **flat._asdict())
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _lower(context: Any, *operands: Any, kernel: Any, **paths: Any) -> Any:
    hardware, portable, refusal = Paths(**paths)
    program, own = compat.program_of(context), core.jaxpr_as_fun(kernel)
    served = [platform for platform in program.platforms if platform in hardware.platforms]
    if program.exported and not hardware.exportable:
        chosen = portable
    elif refusal and not served:
        elsewhere = " and ".join(program.platforms) or "a platform that this jax does not tell"
        raise NotImplementedError(f"{refusal}the program is being compiled for {elsewhere}")
    elif not served or (program.partitioned and not refusal):
        chosen = portable
    elif len(served) == len(program.platforms):
        chosen = own
    else:
        rules = {x: mlir.lower_fun(own if x in served else portable) for x in program.platforms}
        return compat.lower_by_platform(context, rules, *operands)
    return mlir.lower_fun(chosen)(context, *operands)


def _jvp(arrays: Any, tangents: Any, *, portable: Any, refusal: str | None, **_: Any) -> Any:
    """For forward mode over a gradient. No kernel has such a rule, and XLA's loops do."""
    if refusal:
        raise NotImplementedError(f"{refusal}{NO_TANGENT}")
    return jvp_by_some(portable, arrays, tangents)


@_where_possible.def_impl
def _run(*arrays: Any, **programs: Any) -> Any:
    # On finding NaN, JAX would run the program again without `jit`, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return jax.jit(functools.partial(_where_possible.bind, **programs))(*arrays)


_where_possible.def_abstract_eval(lambda *_, kernel, **__: kernel.out_avals)
mlir.register_lowering(_where_possible, _lower)
ad.primitive_jvps[_where_possible] = _jvp
