"""Runs a layer with attention on some devices and the experts on the others."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import P

import jaxaclnn
from jaxaclnn.demo import DemoError
from jaxaclnn.demo.model import Config, Layer

_AXIS, _MOST_DEVICES = "ranks", 4
_LAYOUT: Any = Layer._make(P(_AXIS) if name in ("up", "down") else P() for name in Layer._fields)


class Ranks(NamedTuple):
    """The first `attention` devices serve tokens, and the others hold the experts."""

    devices: Sequence[Any]
    attention: int

    @property
    def mesh(self) -> jax.sharding.Mesh:
        return jax.sharding.Mesh(np.array(self.devices), (_AXIS,))

    def on_each(self, block: Callable[..., Any], config: Config) -> Callable[..., Any]:
        """One of the model's blocks, for a placed layer and arrays from `hand_out`."""
        experts = functools.partial(
            jaxaclnn.disaggregated_expert_layer,
            axis_name=_AXIS,
            num_experts=config.num_local_experts,
            num_attention_ranks=self.attention,
        )

        @jax.shard_map(mesh=self.mesh, in_specs=(_LAYOUT, P(_AXIS)), out_specs=P(_AXIS))
        def on_rank(layer: Layer, arrays: Any) -> Any:
            return block(layer, *arrays, config, experts)

        return lambda layer, *arrays: on_rank(layer, arrays)

    def place(self, layer: Layer) -> Layer:
        spread = functools.partial(
            _experts_by_rank, ranks=len(self.devices), attention=self.attention
        )
        up, down = jax.tree.map(spread, (layer.up, layer.down))
        return Layer(*map(self._put, layer._replace(up=up, down=down), _LAYOUT))

    def hand_out(self, trees: Sequence[Any]) -> Any:
        """Gives each rank its own tree, by joining their arrays along the first axis."""
        return self._put(jax.tree.map(lambda *parts: np.concatenate(parts), *trees), P(_AXIS))

    def parts(self, x: jax.Array) -> list[np.ndarray]:
        """Each rank's."""
        return np.split(np.asarray(x), len(self.devices))

    def _put(self, tree: Any, spec: Any) -> Any:
        return jax.device_put(tree, jax.NamedSharding(self.mesh, spec))


def devices() -> list[Any]:
    """Real ones if there are several, else simulated CPU devices. Call it before JAX starts."""
    if jax.config.values["jax_num_cpu_devices"] < 2:
        with contextlib.suppress(RuntimeError):  # the caller has started JAX already
            jax.config.update("jax_num_cpu_devices", _MOST_DEVICES)
    for platform in (None, "cpu"):
        with contextlib.suppress(RuntimeError):  # JAX_PLATFORMS leaves the CPU out
            if len(jax.local_devices(backend=platform)) > 1:
                return jax.local_devices(backend=platform)[:_MOST_DEVICES]
    raise DemoError("split serving needs two devices: add cpu to JAX_PLATFORMS")


def _experts_by_rank(experts: jax.Array, ranks: int, attention: int) -> np.ndarray:
    """An equal share for each FFN rank, after as many unread zeros for each attention rank."""
    share = -(-len(experts) // (ranks - attention))
    spread = np.zeros((ranks * share, *experts.shape[1:]), experts.dtype)
    spread[attention * share :][: len(experts)] = experts
    return spread
