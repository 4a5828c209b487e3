"""The exchange's back ends, which run anywhere."""

from typing import Any, Protocol

import jax

from jaxaclnn import dispatch
from jaxaclnn.dispatch import Backend, Plan, Registry
from jaxaclnn.exchange import reference, transport
from jaxaclnn.exchange.transport import Route, Senders


class Scatter(Protocol):
    def __call__(
        self, route: Route, tree: Any, ranks: jax.Array, slots: jax.Array, into: Any, tiles: Any
    ) -> tuple[Any, Senders]: ...


SCATTER = Registry[Scatter](
    "the exchange",
    (
        Backend("xla", lambda: transport.scatter),
        Backend("reference", lambda: reference.scatter),
    ),
)


def plan(operator: str, implementation: Any) -> Plan:
    return dispatch.choose(dispatch.request(operator, implementation, SCATTER), SCATTER)
