"""Every use that the benchmarks make of a name that is private to JAX."""


def tell_mosaic(capability: tuple[int, int]) -> None:
    """Which GPU to write code for. With no device it would take Hopper."""
    from jax.experimental.mosaic.gpu import utils

    utils._infer_arch = lambda: capability
