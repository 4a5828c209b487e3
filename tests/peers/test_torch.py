"""Checks against other projects' own code. They need torch, so they run in `.venvs/peers`."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

import jaxaclnn


@pytest.mark.parametrize("element", ["float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize(("rounding", "mode"), [("floor", "FLOOR"), ("ceil", "RCEIL")])
@pytest.mark.parametrize("source", ["float32", "bfloat16"])
def test_torchaos_quantizer(element, rounding, mode, source, rng):
    """On blocks with ordinary scales; torchao treats infinities and code 0 in its own way."""
    x = rng.standard_normal((200, 256)) * 2.0 ** np.arange(-100, 100)[:, None]
    x = x.astype(jnp.dtype(source))
    dtype, tensor = getattr(torch, element), torch.from_numpy(x.astype("f4"))
    scales, elements = to_mx(
        tensor.to(getattr(torch, source)), dtype, 32, ScaleCalculationMode[mode]
    )
    ours = jaxaclnn.mx_quantize(x, axis=-1, dtype=element, rounding=rounding)
    np.testing.assert_array_equal(ours.scales, scales.view(torch.uint8))
    np.testing.assert_array_equal(np.asarray(ours.elements).view("u1"), elements.view(torch.uint8))
    restored = to_dtype(elements, scales, dtype, 32, torch.float32)
    np.testing.assert_array_equal(jaxaclnn.mx_dequantize(ours), restored)
