"""One trial: what is tried, and its steps."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxaclnn.core.threads import outside_the_trace
from jaxaclnn.dispatch.backends import Backend, Registry
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.dispatch.trials import yardstick

COMPILE_SECONDS = 600.0
RUN_SECONDS = 30.0  # a sample takes milliseconds, and XLA's run before it has drained the queue
_OUT_OF_MEMORY = re.compile(r"(?i)RESOURCE_EXHAUSTED|out.of.memory|bad_alloc|aclrtMalloc")
_ON_CHIP_MEMORY = re.compile(r"(?i)\b([vsct]mem|sflag|shared memory|registers?)\b")


class Verdict(NamedTuple):
    failure: str | None = None
    stands: bool = True  # if not, the trial could not be held, and the next process holds it


class Trial(NamedTuple):
    """A kernel variant on a chip. It is plain data, so that it can be stored with its verdict."""

    registry: str
    backend: str
    chip: Chip
    tiles: Any
    shapes: tuple[Any, ...]  # of the pass's arrays
    options: Mapping[str, Any]
    x64: bool
    matmul_precision: str | None
    only_compiles: bool = False  # the shapes are a call's own, and no sample's

    @property
    def kernel(self) -> str:
        return f"{self.backend}, {self.registry}"

    def __str__(self) -> str:
        """Its arrays, the matrices with their types, and what else is not at its default."""
        arrays = (
            jax.tree_util.keystr(path[1:], simple=True, separator=".")
            + f" {x.dtype}{list(x.shape)}" * (len(x.shape) > 1)
            for path, x in jax.tree.leaves_with_path(self.shapes)
            if len(path) > 1
        )
        static = (
            f"{field.name}={value}"
            for part in self.shapes
            if dataclasses.is_dataclass(part)
            for field in dataclasses.fields(part)
            if field.metadata.get("static")
            and (value := getattr(part, field.name)) != field.default
        )
        options = (f"{name}={value}" for name, value in self.options.items() if value)
        tiles = [] if self.tiles is None else [repr(self.tiles)]
        return ", ".join(
            [*arrays, *static, *options, *tiles, *["only compiled"] * self.only_compiles]
        )


def hold(
    trial: Trial, registry: Registry[Any], at_risk: Callable[[], AbstractContextManager[Any]]
) -> Verdict:
    """Should the process end inside `at_risk()`, that is the kernel's doing."""
    backend, sampler = registry.named(trial.backend), registry.sampler
    assert backend is not None and backend.hardware is not None and sampler is not None
    device = backend.hardware.device(trial.chip)
    options = {**trial.options, "tiles": sampler.xla_tiles}

    def xla(arrays: Any) -> Any:
        return yardstick.on_xla(registry.portable.load(), arrays, **options)

    def step(function: Callable[..., Any], *arguments: Any, seconds: float | None = None) -> Any:
        return outside_the_trace(_as_called(trial)(lambda: function(*arguments)), device, seconds)

    def draw(padded: bool) -> tuple[Any, Any]:
        arrays = sampler.draw(np.random.default_rng(padded), padded, *trial.shapes)
        return arrays, xla(yardstick.widened(arrays))

    try:
        samples = [] if trial.only_compiles else [step(draw, padded) for padded in (True, False)]
        with at_risk():
            with _blamed("it does not compile"):
                kernel = step(_compiled, backend, trial, seconds=COMPILE_SECONDS)
            with _blamed("it does not run"):
                results = [
                    step(lambda x: jax.device_get(kernel(*x)), arrays, seconds=RUN_SECONDS)
                    for arrays, _ in samples
                ]
        rounding = max(sampler.rounding(*trial.shapes), backend.rounding)
        for got, (arrays, exact) in zip(results, samples, strict=True):
            plain = functools.partial(step, xla, arrays)
            if failure := yardstick.difference(got, exact, plain, rounding, sampler.times):
                return Verdict(failure)
    except _KernelFault as fault:
        return Verdict(str(fault))
    except Exception as error:
        return Verdict(_summary(error), stands=False)
    return Verdict()


class _KernelFault(Exception):
    pass


@contextlib.contextmanager
def _blamed(what: str) -> Iterator[None]:
    """Any error is the kernel's fault, but for the lack of a memory that others use too."""
    try:
        yield
    except Exception as error:  # a compiler or a plugin may raise anything
        if isinstance(error, MemoryError) or _is_out_of_memory(str(error)):
            raise
        raise _KernelFault(f"{what}: {_summary(error)}") from error


def _is_out_of_memory(message: str) -> bool:
    """A TPU's report on its main memory goes on to list the others, so only its start counts."""
    start = message.strip().partition("\n")[0]
    return bool(_OUT_OF_MEMORY.search(start)) and not _ON_CHIP_MEMORY.search(start)


@contextlib.contextmanager
def _as_called(trial: Trial) -> Iterator[None]:
    """The caller's settings that change a kernel's code."""
    with jax.enable_x64(trial.x64), jax.default_matmul_precision(trial.matmul_precision):
        yield


def _compiled(backend: Backend[Any], trial: Trial) -> Any:
    kernel = functools.partial(backend.load(), **trial.options, tiles=trial.tiles)
    return jax.jit(kernel).lower(*trial.shapes).compile(yardstick.compiler_options("gpu"))


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
