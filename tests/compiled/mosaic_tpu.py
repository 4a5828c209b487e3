"""Reads the Mosaic modules out of a program that is lowered for a TPU."""

import base64
import re

from jax.experimental.mosaic.dialects import tpu
from jax.extend.mlir import ir


def operations_in(lowered):
    """What its kernels do to vectors, as "name operand types -> result types", with no sizes."""
    found = set()

    def element_types(values):
        types = (x.type for x in values if isinstance(x.type, ir.VectorType))
        return dict.fromkeys(str(x.element_type) for x in types)

    def note(operation):
        operands, results = element_types(operation.operands), element_types(operation.results)
        name = operation.name.removeprefix("stable_mosaic.")
        is_idle = name == "vector.shape_cast" and _moves_nothing(operation)
        if (operands or results) and not name.startswith("scf.") and not is_idle:
            found.add(" ".join([name, *operands, "->", *results]))
        return ir.WalkResult.ADVANCE

    for body in re.findall(r"\\22body\\22: ?\\22(.*?)\\22", lowered.as_text()):
        with ir.Context() as context:
            context.allow_unregistered_dialects = True
            tpu.register_dialect(context)  # or jax 0.11 does not know the memory spaces
            ir.Module.parse(base64.b64decode(body)).operation.walk(note)
    return found


def _moves_nothing(cast):
    """Pallas puts such a cast beside a load or store of any type, for an axis that is indexed."""
    shorter, longer = sorted((x.type.shape for x in (*cast.operands, *cast.results)), key=len)
    return longer in (shorter, [1, *shorter])
