"""`python -m jaxaclnn.selfcheck`."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from jaxaclnn import chips, dispatch
from jaxaclnn.mx import ascend as mx_on_ascend
from jaxaclnn.selfcheck import check
from jaxaclnn.selfcheck.__main__ import main
from jaxaclnn.selfcheck.cases import Case, cases


def results(text):
    """The result of each (case, back end) in a report."""
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
    return {(row[0], row[1]): row[5] for row in rows if len(row) == 6 and "e-" in row[4]}


def test_the_command_names_versions_devices_and_what_is_unavailable():
    command = [sys.executable, "-m", "jaxaclnn.selfcheck", "--only", "MX matmul"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert f"jax {jax.__version__}" in report and jax.devices()[0].device_kind in report
    assert re.search(r"ascend +\| unavailable: .*PJRT plugin", report)
    assert results(report)["MX matmul", "xla"] == "ok"


@pytest.mark.parametrize(
    ("chip", "kernel"), [(chips.V5E, "pallas_tpu"), (chips.H100, "pallas_gpu")], ids=["tpu", "gpu"]
)
def test_a_chip_gets_its_kernels(chip, kernel, monkeypatch):
    monkeypatch.setattr(chips, "traced_for", lambda: chip)
    available = [name for name, why_not in check.backends(False).items() if not why_not]
    assert available == ["xla", kernel][: 1 + (jax.__version_info__ >= dispatch.KERNELS_NEED_JAX)]


@pytest.mark.interpreted
def test_the_kernels_in_their_interpreters(capsys):
    assert main(["--interpret", "--only", "MX matmul"]) == 0
    found = results(capsys.readouterr().out)
    assert [found["MX matmul", f"pallas_{x}_interpret"] for x in ("tpu", "gpu")] == ["ok", "ok"]


@pytest.mark.slow
def test_every_case_on_every_back_end(standin, capsys):
    assert main([]) == 0
    found = results(capsys.readouterr().out)
    assert len(found) == 2 * len(cases())
    assert {key: result for key, result in found.items() if result != "ok"} == {
        ("attention, soft cap, dropout, bfloat16", "ascend"): (
            "refused: CANN's operator has no soft cap"
        ),
        ("grouped matmul, float32", "ascend"): "refused: CANN's operator takes int4 weights only",
    }


def test_a_wrong_result_fails_the_command(standin, monkeypatch, capsys):
    assert main(["--only", "MX matmul"]) == 0
    assert results(capsys.readouterr().out)["MX matmul", "ascend"] == "ok" and standin.calls()
    # The scales in the order that a plain reshape would give.
    pairs = mx_on_ascend._pairs
    monkeypatch.setattr(mx_on_ascend, "_pairs", lambda x: pairs(x).mT.reshape(pairs(x).shape))
    jax.clear_caches()
    assert main(["--only", "MX matmul"]) == 1
    assert list(results(capsys.readouterr().out).values()) == ["ok", "MISMATCH"]
    jax.clear_caches()


def test_verdicts():
    def run(backend, x):
        if backend in ("refuses", "breaks"):
            reason = "x cannot run on 'y': too big" if backend == "refuses" else "no lowering"
            raise NotImplementedError(reason)
        forward = {"nan": x.at[0].set(jnp.nan), "finite": jnp.nan_to_num(x, neginf=0)}
        return forward.get(backend, x), {"gradient": x * 1.01}.get(backend, x)

    case = Case("toy", lambda rng: (jnp.array([1, 2, -jnp.inf]),), run, 1e-3)
    rows = check.compare(case, ["same", "nan", "finite", "gradient", "refuses", "breaks"])
    assert [(row.verdict, row.failed) for row in rows] == [
        ("ok", False),
        *[("MISMATCH", True)] * 3,
        ("refused", False),
        ("ERROR", True),
    ]
