"""Special functions, against scipy in float64."""

import pytest
import scipy.special
import torch
from torch import special

from benchmarks.operators import used
from tolmodel import recommend_for

pytestmark = pytest.mark.usefixtures("simulation_alone")

FUNCTIONS = {
    "bessel_j0": (lambda x, _: special.bessel_j0(x), lambda x, _: scipy.special.j0(x)),
    "bessel_y0": (lambda x, _: special.bessel_y0(x), lambda x, _: scipy.special.y0(x)),
    "airy_ai": (lambda x, _: special.airy_ai(-x), lambda x, _: scipy.special.airy(-x)[0]),
    "k1": (lambda x, _: special.modified_bessel_k1(x), lambda x, _: scipy.special.k1(x)),
    "igamma": (torch.igamma, scipy.special.gammainc),
    "igammac": (torch.igammac, scipy.special.gammaincc),
    "zeta": (
        lambda x, q: special.zeta(x + 1, q + 1),
        lambda x, q: scipy.special.zeta(x + 1, q + 1),
    ),
    "polygamma": (lambda x, _: x.polygamma(2), lambda x, _: scipy.special.polygamma(2, x)),
    "legendre": (
        lambda x, _: special.legendre_polynomial_p(x / 16, 9),
        lambda x, _: scipy.special.eval_legendre(9, x / 16),
    ),
    "nextafter": (torch.nextafter, lambda x, _: x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_pair_holds_and_is_nearly_reached(name):
    (fn, true), args = FUNCTIONS[name], torch.rand(2, 1000) * 15 + 0.1
    tol = recommend_for(fn, *args, reference="exact")
    assert 1 / 40 < used(fn(*args), torch.from_numpy(true(*args.double().numpy())), tol) <= 1


def test_frexp_is_exact():
    mantissa, exponent = recommend_for(torch.frexp, x := torch.randn(100))
    assert (tuple(mantissa), exponent) == (tuple(recommend_for(torch.clone, x)), None)
