"""What to say where a factorization has more than one right answer."""

import math

from tolmodel.tracing.graph import History

_ADVICE = {
    "pivots": "The factors of {} are not unique: two candidates for a pivot are near in size. "
    "Compare P @ L @ U, or a solution, instead of the factors.",
    "signs": "The factors of {} are not unique: the pair is for the signs of Householder's "
    "reflections, as in LAPACK. For any other method compare Q * s and s[:, None] * R, where "
    "s = R.diagonal().sign(), or Q @ R.",
    "vectors": "The vectors of {} are not unique: each may have any sign or phase, and those of "
    "close values may mix. The pair is wide, to cover that. Compare instead abs() of the vectors, "
    "the matrix rebuilt from them, or for close values the projector V @ V.mH of their group.",
    "order": "The results of {} are not unique: the values come in any order, and each vector "
    "with any phase. Compare instead the sorted values, and abs() of the vectors in that order.",
    "rank": "The result of {} is not unique: by default it cuts off singular values that a wider "
    "dtype keeps. The pair is wide, to cover both. Pass rcond or rtol, or compare the residual.",
}
# The pair holds to these conventions, so a result that shows them is told of them in any case.
_CONVENTIONS = ("signs", "order")


def advice(history: History, jump: float, typical: float, magnitude: float) -> list[str]:
    """The warnings for a result that depends on such a choice.

    It does if turning the choice moves it more than rounding does. Vectors that have lost half
    their digits are taken to be those of close values.
    """
    return [
        _ADVICE[kind].format(label)
        for label, kind in sorted(history.jumps)
        if kind in _ADVICE
        and (
            jump > typical
            or (kind in _CONVENTIONS and history.is_factor)
            or (kind == "vectors" and typical > math.sqrt(history.unit) * magnitude)
        )
    ]
