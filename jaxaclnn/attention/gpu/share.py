"""What a family of kernels gives the shared arithmetic: a warpgroup's loads and products."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxaclnn.attention.gpu.jobs import Arrays, Job, part_of_vector


class Step(Protocol):
    """Of a backward kernel. Its blocks are [kept entries, streamed entries]."""

    first: jax.Array  # the first streamed entry

    def vector(self, name: str) -> jax.Array | None:
        """A streamed vector, repeated along the columns."""

    def products(self, offset: Callable[[], Any] | None) -> tuple[jax.Array, Any]:
        """The dot products, and given an `offset`, the weights' gradient on top of that."""

    def add(self, sums: Arrays, terms: Mapping[str, tuple[jax.Array, str]]) -> dict[str, Any]:
        """Each sum, plus its term's block times the streamed matrix that the term names."""


@dataclass(frozen=True)
class Share(ABC):
    """One warpgroup's part of a job."""

    inputs: Arrays
    outputs: Arrays
    job: Job
    entries: Any  # a slice
    step: int

    @property
    def shape(self) -> tuple[int, int]:
        """Of a step's block of pairs."""
        return self.entries.size, self.step

    def vector(self, name: str) -> jax.Array:
        """One value for each entry, from global memory."""
        part = part_of_vector(self.inputs[name], self.job.head, self.entries)
        return plgpu.load(part, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)

    def lasting_vector(self, name: str) -> Callable[[], jax.Array]:
        """What gives that vector in each step."""
        values = self.vector(name)
        return lambda: values

    def store_vector(self, name: str, values: jax.Array) -> None:
        self.outputs[name][self.job.head, self.entries] = values

    @abstractmethod
    def store_matrix(self, name: str, values: jax.Array) -> None:
        """Rows past the output's end are dropped."""


class Walk(Protocol):
    """The steps of a backward kernel's job, for each head that it streams."""

    def width(self, name: str) -> int:
        """Of a matrix, on the chip."""

    def fold(self, body: Callable[[Step, bool, Any], Any], sums: Any) -> Any:
        """`body` takes a step, whether it is masked, and the sums."""
