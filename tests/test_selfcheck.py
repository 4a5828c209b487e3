"""`python -m jaxaclnn.selfcheck`."""

import re
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import pytest

from jaxaclnn.core import compat
from jaxaclnn.dispatch import chips
from jaxaclnn.selfcheck import check, timing
from jaxaclnn.selfcheck.__main__ import main
from jaxaclnn.selfcheck.cases import Case, cases
from jaxaclnn.selfcheck.races import Race, races
from jaxaclnn.vendor import scale_pairs

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("no_verdicts")]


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
    if chips.traced_for().is_cpu:
        assert results(report)["MX matmul", "cpu"] == "ok"


@pytest.mark.parametrize(
    ("chip", "kernels"),
    [
        (chips.V5E, ["pallas_tpu"]),
        (chips.H100, ["pallas_gpu", "pallas_ampere"]),
        (chips.A100, ["pallas_ampere"]),
    ],
    ids=["v5e", "h100", "a100"],
)
def test_a_chip_gets_its_kernels(chip, kernels, monkeypatch):
    monkeypatch.setattr(chips, "traced_for", lambda: chip)
    available = [name for name, reason in check.backends(False).items() if not reason]
    assert available == ["xla", *kernels * compat.HAS_KERNELS]


@pytest.mark.stand_in("interpreter")
def test_the_kernels_in_their_interpreters(capsys):
    assert main(["--interpret", "--only", "MX matmul"]) == 0
    found = results(capsys.readouterr().out)
    families = "tpu", "gpu", "ampere"
    assert [found["MX matmul", f"pallas_{x}_interpret"] for x in families] == ["ok"] * 3


@pytest.mark.slow
def test_every_case_on_every_back_end(standin, capsys):
    assert main([]) == 0
    found = results(capsys.readouterr().out)
    assert len(found) == 3 * len(cases())
    # The CPU poses as an Ascend device here, so its own kernels have the next test.
    assert {key: x for key, x in found.items() if x != "ok" and key[1] != "cpu"} == {
        ("attention, soft cap, dropout, bfloat16", "ascend"): (
            "refused: CANN's operator has no soft cap"
        ),
        **{
            (f"grouped matmul, {x}", "ascend"): "refused: CANN's operator takes int4 weights only"
            for x in (
                "float32",
                "bfloat16",
                "float16",
                *(f"{x}, bfloat16 rows" for x in ("MXFP4", "NVFP4", "FP8")),
            )
        },
        ("grouped matmul, int4, bfloat16 rows", "ascend"): (
            "refused: CANN's operator takes int8 activations only, not bfloat16"
        ),
        ("exchange", "ascend"): "refused: attention_to_ffn has no 'ascend' back end",
        **{
            (
                f"paged attention, {cache}",
                "ascend",
            ): "refused: paged_attention has no 'ascend' back end"
            for cache in ("bfloat16", "FP8")
        },
    }


@pytest.mark.slow
def test_every_case_on_the_cpu_kernels(capsys):
    assert main([]) == 0
    found = {key: x for key, x in results(capsys.readouterr().out).items() if key[1] == "cpu"}
    assert len(found) == len(cases())
    assert {key: result for key, result in found.items() if result != "ok"} == {
        ("exchange", "cpu"): "refused: attention_to_ffn has no 'cpu' back end"
    }


def test_a_wrong_result_fails_the_command(standin, monkeypatch, capsys):
    assert main(["--only", "MX matmul"]) == 0
    assert results(capsys.readouterr().out)["MX matmul", "ascend"] == "ok" and standin.calls()
    # The scales in the order that a plain reshape would give.
    pairs = scale_pairs.paired
    monkeypatch.setattr(scale_pairs, "paired", lambda x: pairs(x).mT.reshape(pairs(x).shape))
    jax.clear_caches()
    assert main(["--only", "MX matmul"]) == 1
    found = results(report := capsys.readouterr().out)
    assert [found["MX matmul", backend] for backend in ("xla", "ascend")] == ["ok", "MISMATCH"]
    assert re.search(r"ascend, the MX matmul .*\| FAILED: result has", report)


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


def test_the_exchange_is_checked_and_timed_on_all_devices(capsys):
    assert main(["--time", "--only", "exchange"]) == 0
    report = capsys.readouterr().out
    assert results(report)["exchange", "xla"] == "ok"
    for entrant in ("all_to_all", "xla"):
        count = min(len(jax.local_devices()), 8)
        assert re.search(
            rf"exchange, {count} x .*\| {entrant} +\| +[\d.]+ \| +[\d.]+x \| ok", report
        )


def test_a_name_that_only_a_timed_call_holds(capsys, monkeypatch):
    monkeypatch.setattr(timing, "SECONDS", -1)
    assert main(["--time", "--only", "both passes"]) == 0
    assert "not run: out of time" in capsys.readouterr().out


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_each_race_and_its_peer_give_as_many_numbers(platform):
    for race in races(platform)[:-1]:  # the exchange has room for any routing, and its peer has not
        arrays = jax.eval_shape(race.draw)
        ours = jax.eval_shape(lambda *x, race=race: race.run("xla", *x), *arrays)
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            theirs = jax.eval_shape(race.peer, *arrays)
        assert [x.size for x in jax.tree.leaves(ours)] == [x.size for x in jax.tree.leaves(theirs)]


def test_verdicts_on_laps():
    def run(backend, x):
        if backend in ("refuses", "breaks"):
            reason = "x cannot run on 'y': too big" if backend == "refuses" else "no lowering"
            raise NotImplementedError(reason)
        return {"nan": x.at[0].set(jnp.nan), "off": x * 1.1}.get(backend, x)

    race = Race("toy", lambda: (jnp.ones(2),), run, "peer", lambda x: run("breaks", x))
    laps = timing.laps(race, ["a", "b", "nan", "off", "refuses", "breaks"], time.monotonic() + 999)
    assert [(lap.verdict, lap.failed) for lap in laps] == [
        ("not run", False),
        *[("ok", False)] * 2,
        *[("MISMATCH", True)] * 2,
        ("refused", False),
        ("ERROR", True),
    ]
    assert [lap.detail for lap in timing.laps(race, ["a"], 0)] == ["out of time"] * 2
