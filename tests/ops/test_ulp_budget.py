import pytest
import torch

import tolmodel
from tolmodel import bf16


def test_two_steps_at_eight_is_the_reported_budget():
    tol = tolmodel.recommend("ulp", bf16, ulps=2, scale=8)
    assert (tol.atol, tol.rtol, tol.basis) == (0.125, 2**-6, "stated")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_scale_defaults_to_one_and_nothing_is_rounded_up(dtype):
    eps = torch.finfo(dtype).eps
    assert tuple(tolmodel.recommend("ulp", dtype, ulps=3)) == (3 * eps, 3 * eps)


def test_audit_fails_a_pair_narrower_than_the_budget():
    budget = dict(ulps=2, scale=8)
    assert not tolmodel.audit("ulp", bf16, atol=0.125, rtol=2**-6, **budget).flaky
    assert tolmodel.audit("ulp", bf16, atol=1e-5, rtol=1e-2, **budget).flaky


def test_a_budget_of_one_step_cannot_see_truncation():
    assert tolmodel.recommend("ulp", "fp16", ulps=1).missed == ("truncation",)
    assert tolmodel.recommend("ulp", "fp16", ulps=0).missed == ()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [({}, "needs ulps"), ({"ulps": -1}, "ulps"), ({"ulps": 1, "scale": 1e5}, "scale.*overflows")],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        tolmodel.recommend("ulp", "fp16", **arguments)
