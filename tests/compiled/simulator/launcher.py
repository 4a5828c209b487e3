"""Puts the simulator in the place of a GPU, while XLA runs the rest of a program on the CPU."""

import contextlib
import functools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo
from jax.ref import AbstractRef

from benchmarks import compilers
from benchmarks.static import ptx
from jaxaclnn.dispatch import chips
from jaxaclnn.pallas import gpu
from tests.compiled.simulator import machine


@contextlib.contextmanager
def simulating(chip, edit=lambda text: text):
    """Calls are traced for `chip`. `edit` may plant a fault in each kernel's PTX."""
    launch = functools.partial(_launch, gpu.launch, chip, edit)
    jax.clear_caches()
    named = chips.Chip(compilers.GPUS[chip][0])
    with mock.patch.object(gpu, "launch", launch), chips.assumed(named):
        yield
    jax.clear_caches()


def _launch(real, chip, edit, kernel, operands, *, out_shape=(), **options):
    leaves, tree = jax.tree.flatten(list(operands))
    refs = [n for n, x in enumerate(leaves) if isinstance(jax.typeof(x), AbstractRef)]
    arrays = [x[...] if n in refs else x for n, x in enumerate(leaves)]

    def alone(*arrays):
        own = [jax.new_ref(x) if n in refs else x for n, x in enumerate(arrays)]
        outputs = real(kernel, jax.tree.unflatten(tree, own), out_shape=out_shape, **options)
        return *jax.tree.leaves(outputs), *(jax.freeze(own[n]) for n in refs)

    lowered = compilers.lower_for(chip, alone, *arrays, keep_unused=True)
    buffers, results = _wiring(lowered.compiler_ir())
    with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_HOST_LLVM="1"):
        (compiled,) = ptx.compiled(lowered)
    parameters = [buffers[n] for n in _order_of_parameters(compiled.log)]
    thread = _thread_with_subnormals()
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in lowered.out_info]

    def simulate(*arrays):
        known = {("argument", n): np.asarray(x) for n, x in enumerate(arrays)}
        for name, x in zip(results, shapes, strict=True):
            unwritten = np.full(x.size * x.dtype.itemsize, 255, "u1")
            known.setdefault(name, unwritten.view(x.dtype).reshape(x.shape))
        program = edit(compiled.ptx), options["grid"].values(), compiled.shared_bytes
        after = thread.submit(machine.launch, *program, [known[x] for x in parameters]).result()
        return [after[parameters.index(name)] for name in results]

    outputs = list(jax.pure_callback(simulate, shapes, *arrays))
    for n in reversed(refs):
        leaves[n][...] = outputs.pop()
    return jax.tree.unflatten(jax.tree.structure(out_shape), outputs)


@functools.cache
def _thread_with_subnormals():
    """XLA's threads may flush them to zero, as would any that starts in a callback."""
    thread = ThreadPoolExecutor(1)
    thread.submit(int).result()
    return thread


def _order_of_parameters(host_code):
    """The host passes a call's buffers on in an order of its own, less those that are not used."""
    body = re.search(r"(?s)define \w+ @\w+_mosaic_gpu\(.*?\n}", host_code)[0]
    places = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %\d, i32 (\d+)", body))
    loads = re.findall(r"(%\d+) = load ptr, ptr (%\d+)", body)
    numbers = {value: int(places.get(place, 0)) for value, place in loads}
    return [numbers[x] for x in re.findall(r"store ptr (%\d+)", body) if x in numbers]


def _wiring(module):
    """Names for the buffers of a program's one kernel, and for the program's results."""
    functions = {x.name.value: x for x in module.body if x.operation.name == "func.func"}
    buffers = []

    def follow(function, names):
        known = dict(zip(function.arguments, names, strict=True))
        for operation in (x.operation for x in function.entry_block):
            inputs, attributes = [known.get(x) for x in operation.operands], operation.attributes
            outputs = inputs
            if operation.name == "func.call":
                outputs = follow(functions[attributes["callee"].value], inputs)
            elif "output_operand_aliases" in attributes or "mhlo.backend_config" in attributes:
                outputs = [("result", n) for n in range(len(operation.results))]
                for alias in dict(attributes).get("output_operand_aliases", ()):
                    alias = stablehlo.OutputOperandAlias(alias)
                    outputs[sum(alias.output_tuple_indices)] = inputs[alias.operand_index]
                buffers.extend([*inputs, *(x for x in outputs if x not in inputs)])
            known.update(zip(operation.results, outputs, strict=False))
        return inputs

    main = functions["main"]
    results = follow(main, [("argument", n) for n in range(len(main.arguments))])
    return buffers, results
