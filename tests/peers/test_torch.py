"""Checks against other projects' own code. They need torch, so `make test-peers` runs them."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx

import jaxaclnn
from jaxaclnn.demo import batches, checkpoint, model
from jaxaclnn.demo.generate import Engine, Request, Sizes, generate
from tests.support import assert_close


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


@pytest.mark.parametrize("tied", [True, False])
def test_a_checkpoint_that_transformers_saved(tied, tmp_path, rng):
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4}
    gains = {"attention_multiplier": 0.3, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
    config = transformers.GraniteMoeConfig(
        **sizes, **gains, residual_multiplier=0.7, initializer_range=0.3, tie_word_embeddings=tied
    )
    network = transformers.GraniteMoeForCausalLM(config).eval()
    network.save_pretrained(tmp_path)
    tokens = rng.integers(0, 50, 40).tolist()
    logits = network(torch.tensor([tokens])).logits[0, :-1].detach()
    want = torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:]), reduction="none")

    found = checkpoint.find(str(tmp_path))
    got = model.token_losses(checkpoint.load(found), batches.pack([tokens], 40, 1), found.config)
    assert_close(got[:-1], want)

    request = Request(tokens, 24, lambda logits: int(logits.argmax()))
    engine = Engine(checkpoint.load(found), found.config, Sizes.fitting([request]), "f4", None)
    list(generate(engine, [request], found.end_tokens))
    greedy = network.generate(torch.tensor([tokens]), max_new_tokens=24, do_sample=False)
    assert request.new == greedy[0, 40:].tolist()
