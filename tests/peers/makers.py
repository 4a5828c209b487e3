"""What the checks against the formats' makers share."""

import numpy as np
import torch

import jaxaclnn


def torch_weights(rng, n, k, experts=2):
    """[experts, n, k], whose rows and columns differ in size, so that a misplaced scale shows."""
    w = rng.standard_normal((experts, n, k)) + 0.3
    return torch.from_numpy(w * rng.uniform(0.1, 3, (n, 1)) * np.linspace(0.1, 2, k)).float()


def assert_read_as(experts, config, wanted):
    """`wanted` has the maker's float32 [n, k] for each expert, which every entry must equal."""
    got = jaxaclnn.from_checkpoint(experts, config).dequantize()
    np.testing.assert_array_equal(got, np.stack([x.numpy().T for x in wanted]), strict=True)
