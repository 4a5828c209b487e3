"""What a type checker makes of a user's calls."""

import inspect
import typing

import pytest
from mypy import api as mypy

import jaxaclnn

pytestmark = pytest.mark.extended
FLAGS = {  # with the arguments that a call needs
    "varlen_attention": ("return_lse", "x, x, x, [0, 4]"),
    "ring_attention": ("return_lse", "x, x, x, [0, 4], axis_name='ranks'"),
    "paged_attention": ("return_lse", "x, x, x, [[0]], [0, 4], [4]"),
    "dot_product_attention": ("return_residual", "x, x, x"),
}


def test_attentions_result_follows_its_flag(tmp_path):
    lines = ["from typing import assert_type", "from jax import Array", "import jaxaclnn"]
    lines += ["def use(x: Array, either: bool) -> None:"]
    results = {"False": "Array", "True": "tuple[Array, Array]"}
    results["either"] = " | ".join(results.values())
    for name, (flag, arguments) in FLAGS.items():
        call = f"jaxaclnn.{name}({arguments}, is_causal=True"
        lines += [f"    assert_type({call}), Array)"]
        lines += [f"    assert_type({call}, {flag}={x}), {kind})" for x, kind in results.items()]
        lines += [f"    {call}, casual=True)  # type: ignore[call-overload]"]
    (tmp_path / "user.py").write_text("\n".join(lines))
    report, _, status = mypy.run([str(tmp_path / "user.py")])
    assert status == 0, report


@pytest.mark.parametrize("name", FLAGS)
def test_the_overloads_take_every_argument(name):
    function = getattr(jaxaclnn, name)
    overloads = typing.get_overloads(function)
    assert len(overloads) == 3
    for overload in overloads:
        taken = dict(overload.__annotations__)
        (options,) = typing.get_args(taken.pop("options"))
        assert {*taken, *options.__annotations__} == {
            *inspect.signature(function).parameters,
            "return",
        }
