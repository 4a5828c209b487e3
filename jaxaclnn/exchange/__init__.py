"""Rows between attention ranks and FFN ranks, inside `shard_map`."""
