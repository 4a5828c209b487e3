"""Holds this machine's trials again, and replaces their verdicts."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxaclnn.attention import backends as attention
from jaxaclnn.attention.paged import backends as paged
from jaxaclnn.dispatch import Registry
from jaxaclnn.dispatch.explanation import explain
from jaxaclnn.dispatch.trials import verdicts
from jaxaclnn.dispatch.trials.samples import shapes_of
from jaxaclnn.dispatch.trials.trial import Trial, Verdict
from jaxaclnn.layers import fused
from jaxaclnn.moe import backends as moe
from jaxaclnn.mx import backends as mx
from jaxaclnn.selfcheck.cases import Case

_WITH_KERNELS: tuple[Registry[Any], ...] = (
    *(attention.FORWARD, attention.BACKWARD, paged.FORWARD, paged.WRITE),
    *(moe.FORWARD, moe.WEIGHT_GRADIENT, moe.ROW_SUMS, mx.FORWARD, fused.CHAIN),
)
REGISTRIES = {registry.name: registry for registry in _WITH_KERNELS}


def on_record(text: str) -> list[Trial]:
    """Those that earlier programs needed, if their row in the report holds `text`."""
    every = verdicts.stored(REGISTRIES)
    return [trial for trial in every if text in f"{trial.kernel} {trial}".lower()]


def due(cases: Sequence[Case], text: str) -> Iterator[tuple[Trial, Callable[[], Verdict]]]:
    """The trials of `cases`, and then those `on_record`, each with a way to a fresh verdict."""
    earlier, recorded = verdicts.stored(REGISTRIES), on_record(text)
    for case in cases:
        # The report says what the warnings would, and has a row for a case that raises.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(Exception):
            arrays = shapes_of(case.draw(np.random.default_rng(0)))
            explain(functools.partial(case.run, None), *arrays)
    for trial in [*(x for x in verdicts.known() if x not in recorded), *recorded]:
        registry, again = REGISTRIES[trial.registry], trial in earlier
        yield trial, functools.partial(verdicts.verdict_on, trial, registry, again=again)
