"""Pins every public name, argument, default and field, since users' programs rest on them.

After adding one, run `python -m tests.test_public_api` and commit `public_api.txt`. A line may
gain an optional argument; any other change to a line breaks somebody.
"""

import ast
import inspect
import re
from pathlib import Path

import jaxaclnn
from jaxaclnn import aclnn, ascend, models, precompile
from tests.test_package import PUBLIC

PINNED = Path(__file__).with_name("public_api.txt")


class _Named:
    """Stands for a default whose own text would hold an address or a private path."""

    def __init__(self, value):
        self.name = value.__name__

    def __repr__(self):
        return self.name


def signature(function):
    def plain(x):
        named = callable(x.default) and x.default is not x.empty
        return x.replace(annotation=x.empty, default=_Named(x.default) if named else x.default)

    return str(
        inspect.Signature([plain(x) for x in inspect.signature(function).parameters.values()])
    )


def described(name, value):
    if not callable(value) or value is models.ModelError:  # which has a built-in's signature
        yield name if inspect.ismodule(value) or callable(value) else f"{name} = {value!r}"
        return
    yield name + signature(value)
    ours = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("jaxaclnn")]
    for member in sorted({member for kind in ours for member in vars(kind)}):
        attribute = getattr(value, member, None)
        if isinstance(attribute, property):
            yield f"{name}.{member}"
        elif inspect.isroutine(attribute) and not member.startswith("_"):
            yield f"{name}.{member}{signature(attribute)}"


def lines():
    return [
        line
        for module in (jaxaclnn, aclnn, ascend, models, precompile)
        for name in sorted(module.__all__)
        for line in described(f"{module.__name__}.{name}", getattr(module, name))
    ]


def test_the_public_api_is_the_pinned_one():
    assert lines() == PINNED.read_text().splitlines()


def test_the_reference_has_every_name():
    page = (PINNED.parents[1] / "docs/api.md").read_text()
    listed = re.findall(r"(?m)^::: jaxaclnn\.(\w+)$", page)
    assert sorted(listed) == sorted([*jaxaclnn.__all__, "ascend", "models", "precompile"])


def test_no_docstring_example_is_left_out_of_those_that_run():
    """Read from the source, where no name can hide another."""
    run = {inspect.getdoc(value) for value in PUBLIC.values()}
    texts = (path.read_text() for path in Path(jaxaclnn.__file__).parent.rglob("*.py"))
    nodes = (node for text in texts if ">>>" in text for node in ast.walk(ast.parse(text)))
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    written = [ast.get_docstring(node) or "" for node in nodes if isinstance(node, kinds)]
    assert [text for text in written if ">>>" in text and text not in run] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in lines()))
