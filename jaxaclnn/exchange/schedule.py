"""Who sends to whom in each round of `ppermute`. Both directions use the same rule."""

import dataclasses
import math
from collections.abc import Hashable
from dataclasses import dataclass

from jaxaclnn.core.numerics import ceil_div

# A second hop nearly doubles the bytes, but each round is a launch, and an operation to compile.
MOST_DIRECT_ROUNDS = 64


@dataclass(frozen=True)
class Hop:
    """Round i moves slice i, along one axis of the grid of buckets, by `shifts[i]` places."""

    axis: int
    sources: range
    destinations: range
    shifts: range

    def pairs(self, shift: int) -> list[tuple[int, int]]:
        """The (source, destination) ranks of one round."""
        ring = max(len(self.sources), len(self.destinations))
        places = ((rank, (s + shift) % ring) for s, rank in enumerate(self.sources))
        return [(rank, self.destinations[p]) for rank, p in places if p < len(self.destinations)]

    def stays(self, shift: int) -> bool:
        """Whether every rank would send to itself, so that the round is left out."""
        return shift == 0 and self.sources.start == self.destinations.start


@dataclass(frozen=True)
class Schedule:
    """Bucket b of sender s is for receiver (s + b) % ring, if there is one.

    With one hop, round b carries bucket b. With two, b is split into the digits (b // P, b % P),
    and each hop carries together all the buckets that agree in one digit.

    Attributes:
        senders: ranks along `axis_name`; s and the receiver above count from 0 in their ranges.
        capacity: the rows of a bucket. More take further passes.
        hops: 1 or 2; None picks by the size of the ring.
        overlapped: keep the first pass out of the loop over passes. That doubles the program, but
            XLA overlaps a collective in a loop only with work in the same loop.
    """

    axis_name: Hashable
    senders: range
    receivers: range
    capacity: int
    hops: int | None = None
    overlapped: bool = False

    @property
    def ring(self) -> int:
        return max(len(self.senders), len(self.receivers))

    @property
    def grid(self) -> tuple[int, ...]:
        """The buckets, with an axis for each hop. Those past `ring` are empty."""
        if self.hops == 1 or (self.hops is None and self.ring <= MOST_DIRECT_ROUNDS):
            return (self.ring,)
        near = math.isqrt(self.ring - 1) + 1
        return ceil_div(self.ring, near), near

    @property
    def path(self) -> tuple[Hop, ...]:
        if len(self.grid) == 1:
            return (Hop(0, self.senders, self.receivers, range(self.ring)),)
        far, near = self.grid
        # Only the larger side has a rank at every place of the ring, so it does the relaying.
        relays = max(self.senders, self.receivers, key=lambda side: (len(side), side.start))
        across = Hop(0, self.senders, self.receivers, range(0, far * near, near))
        along = Hop(1, relays, relays, range(near))
        return (along, across) if relays == self.senders else (across, along)

    @property
    def rounds(self) -> int:
        return sum(not hop.stays(shift) for hop in self.path for shift in hop.shifts)

    def reversed(self) -> "Schedule":
        return dataclasses.replace(self, senders=self.receivers, receivers=self.senders)


def default_capacity(slots: int, ffn_ranks: int) -> int:
    """Room for an even share of one attention rank's `slots`, and four standard deviations."""
    mean = slots / ffn_ranks
    return max(min(math.ceil(mean + 4 * math.sqrt(mean) + 4), slots), 1)
