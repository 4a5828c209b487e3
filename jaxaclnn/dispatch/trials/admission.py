"""Decides, from its trials and the job's vote, whether `None` may give a call to a kernel."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax

from jaxaclnn.core.compat import setting
from jaxaclnn.core.export import symbolic_shapes
from jaxaclnn.dispatch.backends import Backend, Registry
from jaxaclnn.dispatch.chips import Chip
from jaxaclnn.dispatch.explanation import is_explaining
from jaxaclnn.dispatch.trials import hosts, verdicts
from jaxaclnn.dispatch.trials.samples import shapes_of
from jaxaclnn.dispatch.trials.trial import Trial

_warned: set[tuple[str, str]] = set()


@dataclass(frozen=True)
class Pending:
    """One pass of a call that has no back end yet."""

    registry: Registry[Any]
    chip: Chip
    arrays: tuple[Any, ...]
    options: Mapping[str, Any]

    def admits(self, backend: Backend[Any], tiles: Any, refusal: str | None) -> tuple[bool, str]:
        """With the reason. A `refusal` comes here too, since other hosts may have none."""
        assert backend.hardware is not None
        if backend.hardware.device(self.chip) is None or symbolic_shapes(self.arrays):
            return not refusal, refusal or "with no trial, as the program is to run elsewhere"
        shapes = shapes_of(self.arrays)
        refusal = refusal or self._failure(backend, tiles, shapes)
        if len(voters := hosts.voters(self.arrays)) > 1:
            question = repr((self.registry.name, backend.name, shapes, self.options))
            # One process may well ask `explain` by itself.
            if objection := hosts.objection(question, voters, refusal, votes=not is_explaining()):
                refusal = refusal or self._warn(
                    backend, f"the job voted against it for {self.registry.name}: {objection}"
                )
        return not refusal, refusal or "which passed its trial"

    def _trials(self, backend: Backend[Any], tiles: Any, shapes: tuple[Any, ...]) -> list[Trial]:
        """Those that the call depends on; none if it is empty."""
        hardware, sampler = backend.hardware, self.registry.sampler
        assert hardware is not None and sampler is not None
        is_empty = any(0 in x.shape for x in jax.tree.leaves(shapes))
        if is_empty or not (sample := sampler.shrink(backend.tile_size(tiles), *shapes)):
            return []
        own = Trial(
            *(self.registry.name, backend.name, self.chip, tiles, shapes, self.options),
            x64=setting("jax_enable_x64"),
            matmul_precision=setting("jax_default_matmul_precision"),
        )
        small = own._replace(tiles=hardware.sample_tiles(tiles), shapes=sample)
        return [small, own._replace(only_compiles=True)][: 1 + hardware.compiles_each_shape]

    def _failure(self, backend: Backend[Any], tiles: Any, shapes: tuple[Any, ...]) -> str | None:
        trials = self._trials(backend, tiles, shapes)
        for trial in trials:
            failure, stands = verdicts.verdict_on(trial, self.registry)
            if failure:
                sizes = " at the call's own sizes" * trial.only_compiles
                outcome = "failed" if stands else "could not be held in this process"
                reason = f"its trial for {self.registry.name}{sizes} {outcome}: {failure}"
                return self._warn(backend, reason)
        return None if trials else "the call is empty"

    def _warn(self, backend: Backend[Any], reason: str) -> str:
        """Once for each kernel. Returns the reason."""
        if (kernel := (self.registry.name, backend.name)) not in _warned:
            _warned.add(kernel)
            warnings.warn(
                f"jaxaclnn takes XLA in place of the {backend.name!r} kernel on {self.chip.kind}, "
                f"because {reason}. For a bug report, run `python -m jaxaclnn.selfcheck`, which "
                "also holds the trial again.",
                RuntimeWarning,
                stacklevel=1,
            )
        return reason
