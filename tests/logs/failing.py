"""A suite whose real log the tests read. Each test's name starts with the verdict that is due."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

A, B = torch.randn(2, 32, 512, generator=torch.Generator().manual_seed(0))
EXACT, GOOD = A.double() @ B.double().T, (A @ B.T).double()
BAD = GOOD * 1.01
TIGHT = {"atol": 1e-6, "rtol": 1e-7}


@pytest.mark.parametrize("name", ["a - b", "*[x](y)<b>"])
def test_noise_twice_alike(name):
    assert_close(GOOD, EXACT, **TIGHT)


def test_suspect_torch():
    try:
        assert_close(BAD, EXACT, **TIGHT)
    except AssertionError as error:
        print(error)
        raise


def test_suspect_chained():
    try:
        assert_close(BAD * 2, EXACT, **TIGHT)
    except AssertionError as error:
        raise RuntimeError(f"{error}\n\nCaused by sample input at index 3") from error


def test_noise_scalar():
    assert_close(EXACT[0, 0] * (1 + 1e-7), EXACT[0, 0], atol=0, rtol=1e-8)


def test_suspect_scalar():
    assert_close(BAD[0, 0], EXACT[0, 0])


def test_suspect_nan():
    assert_close(GOOD * torch.nan, EXACT)


def test_noise_numpy():
    np.testing.assert_allclose(GOOD, EXACT, **TIGHT)


def test_suspect_decimals():
    np.testing.assert_almost_equal(BAD[0, 0].item(), EXACT[0, 0].item())


def test_noise_approx():
    assert GOOD.numpy() == pytest.approx(EXACT.numpy(), rel=1e-8)


def test_suspect_approx_scalar():
    assert BAD[0, 0].item() == pytest.approx(EXACT[0, 0].item())


def test_unclear_allclose():
    assert torch.allclose(GOOD, EXACT, **TIGHT)


def test_suspect_limit():
    assert (BAD - EXACT).abs().max().item() <= 1e-3


def test_no_comparison():
    assert np.allclose(GOOD, GOOD)
    assert bool(GOOD.isnan().any())
