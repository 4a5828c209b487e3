"""Every test of JAX's version and every use of a name that is private to it.

Private names are looked up when they are used, so that a rename costs one feature and not the
import.
"""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jaxlib

JAXLIB_VERSION = jaxlib.__version__
VERSIONS = f"jax {jax.__version__}, jaxlib {JAXLIB_VERSION}"
_KERNELS_NEED = (0, 11, 2)
HAS_KERNELS = jax.__version_info__ >= _KERNELS_NEED
# Older interpreters lack instructions, and do not raise on a race.
HAS_INTERPRETERS = jax.__version_info__ >= (0, 12)
REFUSES_SLOW_STORES = jax.__version_info__ >= (0, 12)
DECLARES_INLINE_WRITES = jax.__version_info__ >= (0, 12)
# On a CPU, older versions convert a whole bfloat16 array to read or write a slice of it.
SLICES_BFLOAT16 = jax.__version_info__ >= (0, 12)
GATHERS_BFLOAT16 = jax.__version_info__ >= (0, 11, 2)
# Their CPU compiler aborts on a bfloat16 `psum` in a `shard_map` that leaves explicit axes out.
SUMS_BFLOAT16_ON_ANY_MESH = jax.__version_info__ >= (0, 12, 2)
# Older versions gather arrays along those axes, on the way into it and out of it.
KEEPS_UNMAPPED_SPLITS = jax.__version_info__ >= (0, 11, 2)
# Their `custom_vmap` takes no reference under `jit`.
BATCHES_REFERENCES = jax.__version_info__ >= (0, 12)


class Program(NamedTuple):
    """What is being lowered."""

    platforms: tuple[str, ...]
    exported: bool
    partitioned: bool  # by XLA, over devices that no `shard_map` has told apart
    takes_callbacks: bool = False  # Shardy will partition it in this process, for known devices


def setting(name: str) -> Any:
    """JAX gives its settings no types, and `jax.config.values` reads them all each time."""
    return getattr(jax.config, name)


def kernel_refusal() -> str | None:
    """Why this jax cannot trace the Pallas kernels, if it cannot."""
    needed = ".".join(map(str, _KERNELS_NEED))
    return None if HAS_KERNELS else f"it needs jax {needed} or newer, and this is {jax.__version__}"


def settle_jit_cache_key() -> None:
    """Importing Pallas for TPUs adds an entry to jit's cache key.

    Left to the first kernel, that would happen in the middle of a trace, and the caller's second
    step would compile all over again.
    """
    try:
        if HAS_KERNELS:
            importlib.import_module("jax.experimental.pallas.tpu")
    except ImportError:
        pass  # the TPU back end will give this as its refusal


def vmapped_mesh_axes() -> frozenset[Any]:
    """The explicit axes that split the examples of a surrounding `vmap`, and so are not ours."""
    try:
        return importlib.import_module("jax._src.core").get_axis_env().explicit_mesh_axis_names
    except (ImportError, AttributeError):
        return frozenset()


def concrete_mesh() -> Any:
    """The devices that `jax.set_mesh` was given, if any. JAX does not tell them inside a trace."""
    try:
        mesh = importlib.import_module("jax._src.mesh").get_concrete_mesh()
        return None if mesh.empty else mesh
    except (ImportError, AttributeError):
        return None


def distributed_store() -> Any:
    """The client of the job's key-value store, if `jax.distributed` has started one."""
    try:
        return importlib.import_module("jax._src.distributed").global_state.client
    except (ImportError, AttributeError):
        return None


def program_of(context: Any) -> Program:
    """Reads a lowering rule's context. If that fails, the answer rules out every kernel."""
    try:
        module = context.module_context
        axes = module.axis_context
        if hasattr(axes, "num_devices"):
            partitioned = axes.num_devices > 1
            placed = axes.device_assignment is not None and axes.abstract_mesh is not None
        else:  # inside shard_map
            manual = {*axes.manual_axes, *axes.mesh.manual_axes}
            placed = False
            partitioned = not manual.issuperset(axes.mesh.axis_names)
        platforms = tuple(context.platforms or module.platforms)
        exported = module.lowering_parameters.for_export
        shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
        return Program(platforms, exported, partitioned, placed and shardy and not exported)
    except AttributeError:
        return Program((), False, True)


def lower_by_platform(context: Any, rules: dict[str, Callable[..., Any]], *operands: Any) -> Any:
    """Lowers each rule for its own platform alone.

    On jax 0.11, `lax.platform_dependent` lowers each branch for all platforms, which a TPU's kernel
    refuses.
    """
    lower = importlib.import_module("jax._src.interpreters.mlir").lower_per_platform
    return lower(context, context.primitive.name, rules, None, frozenset(), *operands)


def checkify_rules() -> tuple[dict[Any, Callable[..., Any]], Callable[..., Any]] | None:
    """`checkify`'s table of rules, and its rule for a check; None if they have moved."""
    try:
        internals = importlib.import_module("jax._src.checkify")
        return internals.error_checks, internals.error_checks[internals.check_p]
    except (ImportError, AttributeError, KeyError):
        return None


def keep_though_unused(primitive: Any) -> None:
    """Spares a primitive with no operands from the removal of dead code."""
    rules = importlib.import_module("jax.interpreters.partial_eval").dce_rules
    rules[primitive] = lambda *arguments: ([], arguments[-1])  # their number differs by version


def mosaic_capability() -> tuple[int, int] | None:
    """The compute capability that Mosaic GPU writes code for here, if this jax tells."""
    utils = importlib.import_module("jax.experimental.mosaic.gpu.utils")
    return utils._infer_arch() if hasattr(utils, "_infer_arch") else None


def mlir_dialect(name: str) -> Any:
    return importlib.import_module(f"jaxlib.mlir.dialects.{name}")


def array_in_registers(registers: Any, layout: Any, *, is_signed: bool | None) -> Any:
    """A Mosaic GPU array made from each thread's registers."""
    mosaic = importlib.import_module("jax.experimental.mosaic.gpu")
    return mosaic.FragmentedArray(_registers=registers, _layout=layout, _is_signed=is_signed)
