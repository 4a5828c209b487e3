"""Reports bad traced values under `checkify`, at no cost anywhere else.

`checkify.debug_check` would do, but it leaves an effect in the caller's program, which takes the
whole `jit` off its fast dispatch path and stops `jax.export` from serialising it. The primitive
here is an identity without effects that turns into a check only when `checkify` meets it.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxaclnn.core import compat


def report(value: Any, holds: Any, message: str) -> jax.Array:
    """Returns the integer array `value`; under `checkify`, also fails unless all of `holds`."""
    message = message.replace("{", "{{").replace("}", "}}")
    primitive = _report_primitive()
    if primitive is None:
        checkify.debug_check(jnp.all(holds), message)
        return jnp.asarray(value)
    return primitive.bind(jnp.asarray(value), jnp.all(holds), message=message)


@functools.cache
def _report_primitive() -> Primitive | None:
    if (found := compat.checkify_rules()) is None:
        return None
    rules, discharge = found
    primitive = Primitive("jaxaclnn_report")

    def identity(value: Any, holds: Any, *, message: str) -> Any:
        return value

    def batched(operands: Any, axes: Any, *, message: str) -> Any:
        value, holds = operands
        return primitive.bind(value, jnp.all(holds), message=message), axes[0]

    def checked(*arguments: Any, message: str) -> Any:
        *state, value, holds = arguments  # the state differs between jax versions
        failure, _ = checkify.checkify(lambda ok: checkify.check(ok, message))(holds)
        leaves, tree = jax.tree.flatten(failure)
        error, _ = discharge(*state, *leaves, err_tree=tree, debug=True)
        return error, value

    primitive.def_impl(identity)
    primitive.def_abstract_eval(identity)
    mlir.register_lowering(primitive, lambda context, value, holds, *, message: [value])
    batching.primitive_batchers[primitive] = batched
    rules[primitive] = checked
    return primitive
