"""What `jax.export` needs: names for the public pytrees, and an error for symbolic sizes."""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxaclnn.errors import invalid

Class = TypeVar("Class", bound=type)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def serializable(cls: Class) -> Class:
    """Registers a named tuple or a pytree dataclass. Stored programs hold the class's name."""
    name = f"jaxaclnn.{cls.__name__}"
    if issubclass(cls, tuple):
        jax.export.register_namedtuple_serialization(cls, serialized_name=name)
    else:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda static: json.dumps(static).encode(),
            deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
        )
    return cls


def names_symbolic_sizes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Names the argument when a symbolic size fails. Some work, so none is refused beforehand."""

    @functools.wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            for name, value in inspect.signature(function).bind(*args, **kwargs).arguments.items():
                if shapes := symbolic_shapes(value):
                    expected = "fixed sizes: pad to one, or export a jax.vmap over a symbolic batch"
                    raise invalid(name, f"the symbolic shape {shapes[0]}", expected) from error
            raise

    return wrapper


def symbolic_shapes(tree: Any) -> list[tuple[Any, ...]]:
    shapes = (getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(tree))
    return [shape for shape in shapes if any(map(jax.export.is_symbolic_dim, shape))]
