"""Factorizations, triangular solves and Fourier transforms."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tolmodel.errors import UnknownOp
from tolmodel.tracing.arrays import as_tensor
from tolmodel.tracing.jaxpr.indexing import Shape
from tolmodel.tracing.jaxpr.pointwise import Row, plain


def _permutation(pivots: Tensor, *, permutation_size: int, **_: Any) -> Tensor:
    """The order of the rows after each in turn has been swapped with its pivot."""
    order = as_tensor(np.arange(permutation_size)).repeat(*pivots.shape[:-1], 1)
    for row, pivot in enumerate(pivots.long().split(1, -1)):
        own, other = order[..., row : row + 1].clone(), order.gather(-1, pivot)
        order = order.scatter(-1, pivot, own).slice_scatter(other, -1, row, row + 1)
    return order


def _lu(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    return factors, pivots - 1, _permutation(pivots - 1, permutation_size=a.shape[-2])


def _triangular_solve(a: Tensor, b: Tensor, *, lower: bool, transpose_a: bool, **rest: Any) -> Any:
    a = a.conj() if rest["conjugate_a"] else a
    return torch.linalg.solve_triangular(
        a.mT if transpose_a else a,
        b,
        upper=lower == transpose_a,
        left=rest["left_side"],
        unitriangular=rest["unit_diagonal"],
    )


def _qr(a: Tensor, *, full_matrices: bool, pivoting: bool = False, **_: Any) -> Any:
    if pivoting:
        raise UnknownOp("the rounding of JAX's qr with pivoting=True is not known")
    return torch.linalg.qr(a, "complete" if full_matrices else "reduced")


def _eigh(a: Tensor, *, lower: bool, **_: Any) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(a, "L" if lower else "U")
    return vectors, values


def _svd(a: Tensor, *, compute_uv: bool, full_matrices: bool, **_: Any) -> Any:
    if not compute_uv:
        return torch.linalg.svdvals(a)
    u, values, vh = torch.linalg.svd(a, full_matrices)
    return values, u, vh


def _eig(a: Tensor, *, compute_left_eigenvectors: bool, **rest: Any) -> Any:
    if compute_left_eigenvectors:
        raise UnknownOp("the rounding of JAX's eig with left eigenvectors is not known")
    return torch.linalg.eig(a) if rest["compute_right_eigenvectors"] else torch.linalg.eigvals(a)


def _fft(x: Tensor, *, fft_type: Any, fft_lengths: Shape, **_: Any) -> Tensor:
    transform = getattr(torch.fft, f"{fft_type.name.lower()}n")
    return transform(x, fft_lengths, tuple(range(-len(fft_lengths), 0)))


ROWS: dict[str, Row] = {
    "cholesky": plain(torch.linalg.cholesky),
    "householder_product": plain(torch.linalg.householder_product),
    "geqrf": plain(torch.geqrf),
    "lu": plain(_lu),
    "lu_pivots_to_permutation": _permutation,
    "triangular_solve": _triangular_solve,
    "qr": _qr,
    "eigh": _eigh,
    "eig": _eig,
    "svd": _svd,
    "fft": _fft,
}
