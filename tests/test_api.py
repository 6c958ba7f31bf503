"""The public calls, as a test author meets them."""

import copy
import dataclasses
import pickle
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import tolmodel
from tolmodel import ToleranceWarning, api, audit, bf16, recommend, uniform
from tolmodel.ops import OPS

CASE_A = {"op": "sr_mean", "dtype": bf16, "n": 100_000, "inputs": uniform(0, 100), "numel": 32}
STALLS = {"n": 2**16, "accum_dtype": bf16, "order": "sequential", "inputs": uniform(0, 1)}


@pytest.fixture(scope="module")
def tol():
    return recommend("sum", bf16, n=64, numel=256)


def test_both_ways_to_unpack(tol):
    atol, rtol = tol
    assert {**tol} == dict(tol) == {"atol": atol, "rtol": rtol}
    assert (type(atol), type(rtol), tol.crossover) == (float, float, atol / rtol)


def test_it_goes_straight_into_torch_and_numpy(tol):
    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    actual, expected = x.sum(-1), x.flip(-1).sum(-1)
    torch.testing.assert_close(actual, expected, **tol)
    np.testing.assert_allclose(actual.float(), expected.float(), **tol)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(x[:, 1:].sum(-1), expected, **tol)


def test_it_is_a_value(tol):
    with pytest.raises(dataclasses.FrozenInstanceError):
        tol.atol = 1.0
    text = tol.explain()
    respelt = recommend("SUM", torch.bfloat16, numel=256.0, n=np.int64(64), flake_rate=1e-6)
    restored = pickle.loads(pickle.dumps(tol))
    assert len({tol, respelt, restored, copy.deepcopy(tol)}) == 1
    assert restored.explain() == text
    assert tol != recommend("sum", bf16, n=65, numel=256)


def test_editors_know_the_keywords_of_every_op():
    taken = {name for op in OPS.values() for name in op.arguments}
    assert taken - {"dtype"} <= api._Description.__annotations__.keys()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"op": "summ", "n": 8}, "Did you mean 'sum'"),
        ({"op": "sum", "n": 8, "acum_dtype": bf16}, "Did you mean 'accum_dtype'"),
        ({"op": "sum"}, "needs n"),
        ({"op": "sum", "n": 0}, "n must be at least 1"),
        ({"op": "sum", "n": 8, "dtype": None}, "needs dtype"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        recommend(**{"dtype": bf16, **arguments})


def test_warnings_are_raised_at_the_callers_line_every_time():
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        results = [recommend("sum", bf16, **STALLS) for _ in range(2)]
    assert results[0].warnings
    assert [str(each.message) for each in raised] == [*results[0].warnings] * 2
    assert {(each.category, each.filename) for each in raised} == {(ToleranceWarning, __file__)}


def test_it_warns_exactly_when_zeros_would_pass(tol):
    with pytest.warns(ToleranceWarning, match="all-zero output would pass"):
        blind = recommend("cast", "e4m3", inputs=tolmodel.normal(0, 1e-5))
    assert "zeros" in blind.missed
    assert ("zeros" in tol.caught, tol.warnings) == (True, ())


def test_recommending_and_explaining_load_nothing_heavy():
    program = (
        "import sys, tolmodel.cli; tolmodel.recommend('sum', 'bf16', n=8).explain(); "
        "print(*{'torch', 'ml_dtypes', 'scipy.stats'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == ""


def test_an_audit_gives_the_known_flake_rate_of_the_old_pair():
    old = audit(**CASE_A, atol=3e-5, rtol=3e-5)
    assert old.flake_rate == pytest.approx(0.0233, rel=0.03)
    assert (old.flaky, old.passed, old.recommended) == (True, False, recommend(**CASE_A))
    draws = int(re.search(r"n=([\d,]+) draws\.", old.explain())[1].replace(",", ""))
    assert audit(**{**CASE_A, "n": draws}, atol=3e-5, rtol=3e-5).passed


def test_an_audit_sees_what_a_loose_pair_lets_through():
    loose = audit(**CASE_A, atol=5e-3, rtol=5e-3)
    assert loose.passed
    assert "nearest" in loose.missed
    assert "nearest" in loose.recommended.caught
    assert re.search("also catches .*nearest", loose.explain())
    assert pickle.loads(pickle.dumps(loose)) == loose


def test_an_audits_estimate_is_just_above_a_measured_rate():
    terms = bf16.round(np.random.default_rng(0).standard_normal((16, 200_000)))
    running = terms[0]
    for term in terms[1:]:
        running = bf16.round(running + term)
    exact = terms.sum(0)
    measured = np.mean(np.abs(running - exact) > 0.05 + 0.005 * np.abs(exact))
    kernel = {"accum_dtype": bf16, "order": "sequential", "reference": "exact"}
    estimate = audit("sum", bf16, n=16, numel=1, atol=0.05, rtol=0.005, **kernel).flake_rate
    assert 0 < measured < estimate < 30 * measured


@pytest.mark.parametrize(
    "description",
    [
        CASE_A,
        {"op": "sr_mean", "dtype": bf16, "n": 100_000},
        {"op": "cast", "dtype": "fp16"},
        {"op": "ulp", "dtype": bf16, "ulps": 2, "scale": 8},
        {"op": "all_reduce", "dtype": bf16, "world_size": 4},
    ],
    ids=lambda description: description["op"],
)
def test_our_own_pair_is_not_flaky_but_a_quarter_of_it_is(description):
    tol = recommend(**description)
    own = audit(**description, **tol)
    assert (own.flaky, own.caught, own.missed) == (False, tol.caught, tol.missed)
    assert tol.audit(atol=tol.atol / 4, rtol=tol.rtol / 4).flaky


@pytest.mark.parametrize("atol", [-1e-3, float("nan"), "1e-3", None])
def test_an_audit_refuses_a_bad_pair(atol):
    with pytest.raises((ValueError, TypeError), match="atol"):
        audit(**CASE_A, atol=atol, rtol=1e-3)
