"""The peak of memory while a model loads, in a process of its own."""

import json
import os
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

pytestmark = [pytest.mark.extended, pytest.mark.skipif(sys.platform != "linux", reason="/proc")]

HIDDEN, INNER, EXPERTS, LAYERS = 1024, 512, 16, 4
ON_CPU = {"JAX_PLATFORMS": "cpu"}
# The first load compiles, which takes some tens of MB whatever the model's size.
PROGRAM = """
import pathlib, re, sys
import jax
from jaxaclnn import models

def resident(entry):
    return 1024 * int(re.search(entry + r":\\s*(\\d+)", (own / "status").read_text())[1])

def size(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))

own, (small, whole, weights) = pathlib.Path("/proc/self"), sys.argv[1:]
models.load(small, weights=weights or None)
before = resident("VmRSS")
model = jax.block_until_ready(models.load(whole, weights=weights or None))
print(resident("VmHWM") - before, size(model), size(model.loops) // len(model.config.windows))
"""


def write(folder, quantized, layers, experts, vocabulary):
    """A Mixtral of zeros with a tied head, in bfloat16 or NVFP4."""
    config = {"model_type": "mixtral", "vocab_size": vocabulary, "hidden_size": HIDDEN}
    config |= {"intermediate_size": INNER, "num_hidden_layers": layers, "num_attention_heads": 8}
    config |= {"num_local_experts": experts, "tie_word_embeddings": True}
    floats = {"model.embed_tokens": (vocabulary, HIDDEN), "model.norm": HIDDEN}
    linear = {}
    for at in (f"model.layers.{n}" for n in range(layers)):
        floats |= {f"{at}.{x}_layernorm": HIDDEN for x in ("input", "post_attention")}
        floats[f"{at}.block_sparse_moe.gate"] = experts, HIDDEN
        linear |= {f"{at}.self_attn.{x}_proj": (HIDDEN, HIDDEN) for x in "qkvo"}
        for own in (f"{at}.block_sparse_moe.experts.{e}" for e in range(experts)):
            linear |= {f"{own}.{x}": (INNER, HIDDEN) for x in ("w1", "w3")}
            linear[f"{own}.w2"] = HIDDEN, INNER
    tensors = {f"{x}.weight": np.zeros(y, jnp.bfloat16) for x, y in (floats | linear).items()}
    if quantized:
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        for name, (n, k) in linear.items():
            tensors[f"{name}.weight"] = np.zeros((n, k // 2), "u1")
            tensors[f"{name}.weight_scale"] = np.zeros((n, k // 16), jnp.float8_e4m3fn)
            tensors[f"{name}.weight_scale_2"] = np.ones((), "f4")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("quantized", "weights", "layers", "vocabulary"),
    [(False, "", 1, 100_000), (False, "w4a8", LAYERS, 40_000), (True, "", 3 * LAYERS, 1024)],
)
def test_the_peak_is_near_the_models_size(quantized, weights, layers, vocabulary, tmp_path):
    small = write(tmp_path / "small", quantized, 1, 2, 512 + vocabulary % 512)
    whole = write(tmp_path / "whole", quantized, layers, EXPERTS, vocabulary)
    line = [sys.executable, "-c", PROGRAM, small, whole, weights]
    finished = subprocess.run(line, capture_output=True, text=True, env=os.environ | ON_CPU)
    (tmp_path / "whole/model.safetensors").unlink()  # pytest would keep it
    assert finished.returncode == 0, finished.stderr
    peak, model, layer = map(int, finished.stdout.split())
    assert model > 150e6 and peak < 1.2 * model + layer
