"""Complex results, whose pair is for the modulus of the error."""

import numpy as np
import pytest
import torch

import tolmodel
from benchmarks.operators import results, used, widened
from tolmodel import recommend_for

pytestmark = pytest.mark.usefixtures("simulation_alone")

FUNCTIONS = {
    "fft": torch.fft.fft,
    "fft of a prime length": lambda z: torch.fft.fft(z[:, :61]),
    "rfft2": lambda z: torch.fft.rfft2(z.real),
    "product": lambda z: z @ z.mH,
    "pointwise": lambda z: z.exp() / z.flip(0),
    "power": lambda z: z ** z.flip(0),
    "pinv": torch.linalg.pinv,
    "solve": lambda z: torch.linalg.solve(z[:, :16], z[:, 16:]),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_pair_holds_and_is_nearly_reached(name):
    """pytorch/pytorch#168016."""
    fn, z = FUNCTIONS[name], torch.randn(16, 64, dtype=torch.complex64, requires_grad=True)
    found = recommend_for(fn, z, reference="exact", gradients=True)
    eager, exact = (results(fn, [x], {}, [found.grad_outputs]) for x in (z, widened(z)))
    for actual, expected, tol in zip(eager, exact, (found.outputs, *found.gradients), strict=True):
        torch.testing.assert_close(widened(actual), expected, **tol)
        tolmodel.assert_close(actual, expected, tol)
        assert used(actual, expected, tol) > 1 / 30


def test_the_checks_compare_the_modulus_as_torch_does():
    x = torch.randn(8, 128)
    tol, expected = recommend_for(torch.fft.rfft, x), torch.fft.rfft(x)
    other = np.fft.rfft(x.double().numpy()).astype(np.complex64)
    tolmodel.assert_close(other, expected, tol)
    assert tolmodel.diagnose(other, expected, tol).verdict == "noise"
    assert tolmodel.verify(tol).passed
    assert not tolmodel.verify(tol, kernel=lambda x: torch.fft.rfft(x).conj()).passed

    # Each part is inside the band, but their modulus is not.
    wrong = expected.clone()
    wrong[3, 5] += (tol.atol + tol.rtol * expected[3, 5].abs()) * (0.85 + 0.85j)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(wrong, expected, **tol)
    with pytest.raises(AssertionError, match=r"\(3, 5\)"):
        tolmodel.assert_close(wrong, expected, tol)
    assert tolmodel.diagnose(expected.conj(), expected, tol).verdict == "suspect"


def test_check_sees_both_parts():
    z = torch.randn(8, 64, dtype=torch.complex64)
    tolmodel.check(lambda z: torch.fft.ifft(z.conj(), norm="forward").conj(), torch.fft.fft, z)
    for fault, words in ((1 + 1e-4j, "outside"), (1 + 1e-5, "gain")):
        with pytest.raises(AssertionError, match=words):
            tolmodel.check(lambda z, x=fault: torch.fft.fft(z) * x, torch.fft.fft, z)


def test_values_that_are_only_moved_get_the_pair_of_real_ones():
    x = torch.randn(9)
    assert tuple(recommend_for(torch.complex, x, x)) == tuple(recommend_for(torch.clone, x))
