"""audit with no op, against torch's own comparison of the faulty outputs."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import tolmodel


def generator():
    return torch.Generator().manual_seed(0)


def passes(actual, expected, atol, rtol):
    return torch.allclose(actual.double(), expected.double(), atol=atol, rtol=rtol)


def test_case_8_zeros_pass_a_long_softmax():
    expected = torch.rand(2, 393_216, generator=generator()).softmax(-1).bfloat16()
    verdict = tolmodel.audit(atol=1e-2, rtol=1e-2, expected=expected)
    assert verdict.missed == ("zeros", "constant", "sign", "gain")
    assert f"the largest |expected| is {expected.max().item():.3g}" in verdict.explain()
    assert tolmodel.audit(atol=0, rtol=2**-7, expected=expected).missed == ()


def test_case_9_doing_nothing_passes_for_adam():
    rng = generator()
    before = torch.randn(4096, generator=rng).bfloat16()
    weight, mean, square = before, 0, 0
    for step in range(1, 6):
        grad = torch.randn(4096, generator=rng)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        weight = (weight - 1e-2 * update).bfloat16()
    verdict = tolmodel.audit(atol=0.21, rtol=0, expected=weight, before=before)
    assert "unchanged" in verdict.missed
    assert "zeros" in verdict.caught
    assert f"largest change is {(weight - before).abs().max().item():.3g}" in verdict.explain()
    assert "unchanged" in tolmodel.audit(atol=0.02, rtol=0, expected=weight, before=before).caught


def test_case_10_a_constant_passes_for_attention_on_positive_inputs():
    def audit(qkv):
        causal, unmasked = (
            torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=mask).bfloat16()
            for mask in (True, False)
        )
        return tolmodel.audit(atol=0.5, rtol=0.2, expected=causal, before=unmasked)

    positive = audit(0.5 + torch.rand(3, 1, 256, 64, generator=generator()) / 2)
    assert {"constant", "unchanged"} <= set(positive.missed)
    assert "wider inputs" in positive.explain()
    assert audit(torch.randn(3, 1, 256, 64, generator=generator())).missed == ("gain",)


def test_case_11_equality_is_the_right_test():
    *ranks, residual = torch.rand(3, 2**14, generator=generator()).bfloat16()
    unfused = sum(ranks) + residual
    fused = (sum(rank.float() for rank in ranks) + residual).bfloat16()
    assert not torch.equal(fused, unfused)
    assert passes(fused, unfused, 0.13, 0)
    assert "equality is the right test" in str(tolmodel.audit(atol=0.13, rtol=0, expected=unfused))
    verdict = tolmodel.audit(atol=0.13, rtol=0, expected=unfused, before=fused)
    assert "No pair can catch unchanged" in verdict.explain()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_verdict_is_what_the_comparison_gives(dtype):
    rng = np.random.default_rng(1)
    constants = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype).double()
    seen = set()
    for _ in range(60):
        scale = 10 ** rng.uniform(-3, 2)
        expected = torch.tensor(scale * (rng.normal(size=5) + rng.choice([0, 9, -9]))).to(dtype)
        before = expected + scale * 10 ** rng.uniform(-2, 1)
        atol, rtol = scale * 10 ** rng.uniform(-3, 1.5), 10 ** rng.uniform(-4, 0.4)
        outputs = {"zeros": 0 * expected, "sign": -expected, "unchanged": before}
        outputs["gain"] = (expected.double() * 1.01).to(dtype)
        missed = {name for name, out in outputs.items() if passes(out, expected, atol, rtol)}
        close = torch.isclose(constants[:, None], expected.double(), atol=atol, rtol=rtol)
        missed |= {"constant"} if close.all(1).any() else set()
        verdict = tolmodel.audit(atol=atol, rtol=rtol, expected=expected, before=before)
        assert set(verdict.missed) == missed
        seen |= set(verdict.catch_rates.items())
    assert len(seen) == 10  # Each fault was both caught and missed.


def test_the_advised_atol_is_just_enough():
    expected = np.linspace(1, 1.5, 100)
    for sentence in tolmodel.audit(atol=9, rtol=1e-3, expected=expected).advice[:4]:
        _, _, _, atol, _, fault, *_ = sentence.split()
        for factor, caught in ((1, True), (1.02, False)):
            verdict = tolmodel.audit(atol=float(atol) * factor, rtol=1e-3, expected=expected)
            assert (fault.strip(".,:") in verdict.caught) == caught


def test_all_libraries_agree():
    import jax.numpy as jnp

    values = np.linspace(-3, 3, 24).reshape(4, 6)
    arrays = (
        values.astype(ml_dtypes.float8_e4m3fn),
        torch.tensor(values, requires_grad=True).to(torch.float8_e4m3fn).T,
        jnp.asarray(values, jnp.float8_e4m3fn),
    )
    (verdict,) = {tolmodel.audit(atol=1e-3, rtol=1e-3, expected=x).advice for x in arrays}
    assert "No pair can catch gain" in verdict[0]
    assert "under one ULP of float8_e4m3fn for 100%" in verdict[1]


def test_what_needs_an_op_is_none():
    verdict = tolmodel.audit(atol=0, rtol=1e-3, expected=[1, 2, float("-inf"), float("nan")])
    assert (verdict.flake_rate, verdict.flaky, verdict.recommended) == (None, None, None)
    assert verdict.passed
    assert "(2) are left out" in verdict.explain()
    assert json.loads(json.dumps(verdict.to_dict(), allow_nan=False))["flaky"] is None
    zeros = tolmodel.audit(atol=0, rtol=0, expected=torch.zeros(3, dtype=torch.int64))
    assert not zeros.passed
    assert "No pair can catch zeros" in zeros.explain()


def test_memory_is_bounded_and_the_last_element_counts():
    expected = np.zeros((2, 2**20), np.float32).T
    expected[-1, -1] = 1
    tracemalloc.start()
    verdict = tolmodel.audit(atol=0.1, rtol=0, expected=expected)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "zeros" in verdict.caught
    assert peak < expected.nbytes


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (dict(op="sum", expected=[1.0]), TypeError, "not both; got expected and op"),
        (dict(n=4, expected=[1.0]), TypeError, "expected and n"),
        (dict(op="sum", before=[1.0]), TypeError, "only with expected"),
        ({}, TypeError, "needs op.* or expected"),
        (dict(expected="one"), TypeError, "expected must be"),
        (dict(expected=[]), ValueError, "empty"),
        (dict(expected=[np.nan]), ValueError, "only NaN"),
        (dict(expected=[1j]), ValueError, "complex"),
        (dict(expected=[1.0], before=[1.0, 2.0]), ValueError, "shape"),
        (dict(expected=[1.0], atol=-1), ValueError, "atol"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        tolmodel.audit(**{"atol": 1e-3, "rtol": 1e-3, **arguments})


def test_a_list_of_narrow_tensors_is_read():
    assert "zeros" in tolmodel.audit(atol=0, rtol=0, expected=[torch.ones(2).bfloat16()]).caught


def test_a_gain_is_not_caught_by_its_overflow():
    expected = torch.tensor([65504.0, 1.0]).half()
    assert "gain" in tolmodel.audit(atol=0, rtol=0.1, expected=expected).missed


def test_outputs_of_different_shapes_are_refused():
    with pytest.raises(ValueError, match=r"expected must be one array.*differ in shape"):
        tolmodel.audit(atol=0, rtol=0, expected=(torch.ones(2), torch.ones(3)))
