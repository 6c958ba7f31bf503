"""Linear algebra, against torch's LAPACK in float32 and in float64."""

import pytest
import torch
from torch import linalg

from benchmarks.operators import used
from benchmarks.solvers import SOLVERS, matrix, shares
from tolmodel import NoUsefulTolerance, ToleranceWarning, recommend_for

pytestmark = [
    pytest.mark.usefixtures("simulation_alone"),
    pytest.mark.filterwarnings("ignore::tolmodel.ToleranceWarning"),
]


@pytest.mark.parametrize("name", SOLVERS)
def test_the_pair_holds_and_is_nearly_reached(name):
    fn, make = SOLVERS[name]
    found = shares(fn, make(12, 1e3), gradients=True)
    assert max(found) < 1
    assert max(found) > 1 / 100


def test_the_band_follows_the_condition():
    b = torch.randn(16, 4)
    bands = []
    for condition in (10, 1e4):
        x = matrix(16, 16, condition)
        tol, size = recommend_for(linalg.solve, x, b), linalg.solve(x, b).abs().mean()
        bands.append(tol.atol / size + tol.rtol)
    assert 100 < bands[1] / bands[0] < 3000


def test_a_diagonal_system_is_solved_to_a_few_ulps_whatever_its_condition():
    tol = recommend_for(linalg.solve, torch.logspace(0, 6, 32).diag(), torch.logspace(0, 6, 32) * 3)
    assert tol.atol / 3 + tol.rtol < 16 * 2**-23


def test_cholesky_of_nearly_singular_matrices():
    """keras-team/keras#23705: a fixed atol of 1e-4 fails on the worst of these draws."""
    x = torch.rand(3000, 4, 3, 3)
    draws = x @ x.mT + 1e-5 * torch.eye(3)
    errors = (linalg.cholesky(draws) - linalg.cholesky(draws.double())).abs().amax((1, 2, 3))
    assert errors.max() > 1e-4
    atols = []
    for draw in draws[errors.argsort()[[-1, 300]]]:
        tol = recommend_for(linalg.cholesky, draw, reference="exact")
        assert used(linalg.cholesky(draw), linalg.cholesky(draw.double()), tol) < 1
        atols.append(tol.atol)
    assert atols[1] < 1e-4 < atols[0]


def test_a_matrix_that_rounding_can_make_indefinite_has_no_pair():
    with pytest.raises(NoUsefulTolerance, match="NaN"):
        recommend_for(linalg.cholesky, torch.tensor([[1, 1], [1, 1 + 2**-23]]))


def test_eigenvectors_get_a_pair_that_covers_their_signs_and_advice():
    x = matrix(6, 6, 10, definite=True)
    with pytest.warns(ToleranceWarning, match=r"not unique.*abs\(\)"):
        values, vectors = recommend_for(linalg.eigh, x)
    found = linalg.eigh(x)[1]
    assert used(-found, found, vectors) < 1
    assert not values.analysis.warnings
    followed = recommend_for(lambda x: linalg.eigh(x)[1].abs(), x)
    assert followed.atol < 1e-4
    assert not followed.analysis.warnings


def test_close_eigenvalues_are_named_unless_their_group_is_compared():
    q = linalg.qr(torch.randn(4, 4))[0]
    x = q * torch.tensor([1, 1, 2, 3]) @ q.T
    with pytest.warns(ToleranceWarning, match="close values"):
        recommend_for(lambda x: linalg.eigh(x)[1].abs(), x)
    projector = recommend_for(lambda x: (v := linalg.eigh(x)[1][:, :2]) @ v.T, x)
    assert projector.atol < 1e-4
    assert not projector.analysis.warnings


def test_divide_and_conquer_mixes_the_vectors_of_small_values():
    fn, make = SOLVERS["eigh"]
    with pytest.warns(ToleranceWarning):
        assert max(shares(fn, make(96, 1e5), gradients=False)) < 1


def test_tied_pivots_are_named_unless_the_product_is_compared():
    x = torch.tensor([[0.3, 0.9, 0.2], [-0.3, 0.1, 0.7], [0.1, 0.4, 0.6]])
    with pytest.warns(ToleranceWarning, match="P @ L @ U"):
        tol = recommend_for(lambda x: linalg.lu(x)[2], x)
    assert used(linalg.lu(x[[1, 0, 2]])[2], linalg.lu(x)[2], tol) < 1
    rebuilt = recommend_for(lambda x: linalg.multi_dot(linalg.lu(x)), x)
    assert rebuilt.atol < 1e-5
    assert not rebuilt.analysis.warnings


def test_the_signs_of_qr_and_the_cutoff_of_lstsq_are_named():
    x = torch.randn(6, 3)
    with pytest.warns(ToleranceWarning, match="signs"):
        recommend_for(linalg.qr, x)
    assert not recommend_for(lambda x: torch.mm(*linalg.qr(x)), x).analysis.warnings

    def fn(x, b):
        return linalg.lstsq(x, b, driver="gelsd")[0]

    x, b = matrix(200, 3, 1e5), torch.randn(200)
    with pytest.warns(ToleranceWarning, match="rcond"):
        tol = recommend_for(fn, x, b, reference="exact")
    assert used(fn(x, b), fn(x.double(), b.double()), tol) < 1
    # The gradient goes through pinv, whose cutoff no argument sets.
    assert max(shares(SOLVERS["lstsq"][0], [x, b], gradients=True)) < 1
