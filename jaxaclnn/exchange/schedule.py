"""Who sends to whom in each round of `ppermute`. Both directions use the same rule."""

import math
from collections.abc import Hashable
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """In round r, sender s serves receiver (s + r) % rounds, if there is one.

    Attributes:
        senders: ranks along `axis_name`; s and the receiver above count from 0 in their ranges.
        capacity: the rows that one round carries from one sender. More take further passes.
    """

    axis_name: Hashable
    senders: range
    receivers: range
    capacity: int

    @property
    def rounds(self) -> int:
        return max(len(self.senders), len(self.receivers))

    def pairs(self, number: int) -> list[tuple[int, int]]:
        """The (source, destination) ranks of one round."""
        turns = ((rank, (s + number) % self.rounds) for s, rank in enumerate(self.senders))
        return [(rank, self.receivers[turn]) for rank, turn in turns if turn < len(self.receivers)]

    def reversed(self) -> "Schedule":
        return Schedule(self.axis_name, self.receivers, self.senders, self.capacity)


def default_capacity(slots: int, ffn_ranks: int) -> int:
    """Room for an even share of one attention rank's `slots`, and four standard deviations."""
    mean = slots / ffn_ranks
    return max(min(math.ceil(mean + 4 * math.sqrt(mean) + 4), slots), 1)
