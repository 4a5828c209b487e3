"""The size of CANN's own sample, as a program: it needs 16 devices, and the suite has 8."""

import jax
import numpy as np

from tests.aclnn.exchange_oracle import exchange, loop
from tests.support import assert_same_bits

WORLD, ATTENTION, SHAPE = 16, 8, (1, 8, 9, 7168)


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", WORLD)
    rng = np.random.default_rng(0)
    addresses = rng.permutation(np.argwhere(np.ones((ATTENTION, *SHAPE[:3]))))
    ids = np.zeros((WORLD, 4, 128), np.int32)
    counts = np.zeros((WORLD, 1), np.int64)
    holder = rng.integers(ATTENTION, WORLD, len(addresses))
    for rank in range(ATTENTION, WORLD):
        held = addresses[holder == rank]
        ids[rank, :, : len(held)], counts[rank] = held.T, len(held)
    x = rng.integers(0, 2**16, (WORLD, 128, SHAPE[3]), np.uint16).view(np.float16)
    table = np.tile(rng.permutation(ATTENTION), (WORLD, 1))

    send = exchange(WORLD, SHAPE, num_attention_ranks=ATTENTION, strict=True)
    window = send(x, ids, counts, table)
    assert_same_bits(window, loop(x, ids, counts, SHAPE, table))
    print(f"{np.asarray(window.token_info_table).sum()} rows arrived")


if __name__ == "__main__":
    main()
