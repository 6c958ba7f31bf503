"""As with_numpy.py, for torch."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import tolmodel

X = torch.linspace(1, 2, 100_000)
TOL = tolmodel.recommend("cast", "fp16", numel=len(X))


def test_findings():
    softmax = X.softmax(0).bfloat16()
    assert_close(softmax, softmax, atol=1e-2, rtol=1e-2)  # cannot_fail
    assert_close({"a": [X * 1e-6, None]}, {"a": [X * 1e-6, None]})  # cannot_fail
    assert torch.allclose(X + 1e-6, X.clone().requires_grad_(), 1e-2, 1e-2)  # loose
    assert torch.allclose(X.bfloat16(), X.bfloat16())  # under_ulp
    assert_close((X, X + 1.1e-5), (X, X))  # close_to_flaking


def test_sound_assertions():
    assert_close([X * 1e-6, X], [X * 1e-6, X])
    assert_close(torch.arange(4), torch.arange(4))
    assert_close(X * 1j, X * 1j)
    assert_close(1.0, 1.0)
    assert_close(X.to_sparse(), X.to_sparse())
    assert_close(X.to("meta"), X.to("meta"))
    assert not torch.allclose(X.bfloat16(), -X.bfloat16())
    assert_close(X.half().float(), X, **TOL)


def same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.allclose(a, b)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torch_still_knows_allclose():
    class Mine:
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return {torch.allclose: "mine"}[func]

    assert torch.allclose(Mine(), Mine()) == "mine"
    assert torch.jit.script(same)(X, X)


def test_a_mode_sees_only_the_tests_own_ops():
    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops.append(func)
            return func(*args, **(kwargs or {}))

    ops, x = [], X.half()
    with Counter():
        assert torch.allclose(x, x, atol=5)  # cannot_fail
    assert len(ops) == 1


def test_tolmodels_own_assertion():
    with pytest.warns(tolmodel.ToleranceWarning) as caught:
        tolmodel.assert_close(X.half(), X, tolmodel.recommend("cast", "fp16", numel=10))
    assert caught[0].filename == __file__


def test_fails_with_a_tolerance_in_tolmodels_assertion():
    tolmodel.assert_close(X.half() * 1.1, X, TOL)


def test_fails_with_a_tolerance():
    atol, rtol = TOL
    assert_close(X * 1.1, X, atol=atol, rtol=rtol)


def test_fails_with_a_tolerance_in_allclose():
    assert torch.allclose(X * 1.1, X, **TOL)


def test_fails_in_a_method():
    assert X.allclose(X + 1)


def test_fails_in_approx():
    assert X[:2].tolist() == pytest.approx([1.0, 3.0])


def test_fails_at_a_limit():
    assert (X * 1.1 - X).abs().max() < 1e-4
