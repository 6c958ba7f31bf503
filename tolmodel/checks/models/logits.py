"""The end-to-end figures, from runs of the whole model in which nothing is planted."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tolmodel.checks.models.end_to_end import Changed, EndToEnd
from tolmodel.checks.models.layouts import Padding, by_name
from tolmodel.checks.models.outputs import is_dense, replaced, tensors_of
from tolmodel.checks.models.replay import Replay
from tolmodel.checks.models.simulation import Simulated, Simulation
from tolmodel.judge import quantiles
from tolmodel.model.errors.squares import most_squares
from tolmodel.model.fit import round_up
from tolmodel.tracing.record.isolation import Arguments

# So many logits of each run are read at once.
_PIECE = 2**17
# A few runs settle a result that lies where they do, and more are made for any other.
_FIRST_RUNS, _MORE_RUNS = 4, 12
# These only choose between the two, and fail nothing. Correct runs have up to 1.1 times the
# expected divergence, and no limit from more runs is under 6 deviations. A limit that is over 3
# times the expected divergence comes of errors that positions share, which few runs tell poorly.
_USUAL_KL, _USUAL, _LOOSE = 1.25, 6, 3
# The label that transformers and `cross_entropy` leave out.
_IGNORED = -100
Loss = Callable[[Tensor], float]


@dataclass
class Logits:
    """Notes the model's logits as its run ends, and works the figures out afterwards."""

    replay: Replay
    model: nn.Module
    arguments: Arguments
    padding: Padding
    loss: Callable[[Any], Any] | None
    _seen: tuple[Any, str, Tensor, Simulation] | None = None

    def see(self, output: Any, matched: Mapping[str, Tensor]) -> None:
        if (path := self._path(own := tensors_of(output))) is None or own[path].itemsize > 4:
            return
        # Where only the head's output was recorded, it has been planted by now.
        if path in matched or self.replay.is_planted(own[path]):
            actual = matched.get(path, self.replay.current(own[path]))
            plain = replaced(output, {key: x.detach() for key, x in own.items() if is_dense(x)})
            self._seen = plain, path, actual, self.replay.simulation(own[path], through=True)

    def figures(self, rate: float) -> EndToEnd | None:
        if self._seen is None:
            return None
        output, path, actual, simulation = self._seen
        real = self.padding.real(actual.shape)
        rows = torch.ones(actual.shape[:-1], dtype=torch.bool, device="cpu")
        rows = rows if real is None or real.shape[-1] > 1 else rows & real[..., 0]
        actual = actual.to(simulation.eager.device)

        def judged(runs: int) -> EndToEnd:
            losses = self._losses(output, path, actual, one := simulation.at_least(runs), rows)
            return _judged(actual, one, rows, losses, rate, self.replay.unfollowed)

        return first if _is_settled(first := judged(_FIRST_RUNS)) else judged(_MORE_RUNS)

    def _path(self, own: Mapping[str, Any]) -> str | None:
        """An output of that name, or else one that scores each token of an embedding."""
        floats = {
            k: x for k, x in own.items() if is_dense(x) and x.is_floating_point() and x.numel()
        }
        sizes = {x.num_embeddings for x in self.model.modules() if isinstance(x, nn.Embedding)}
        sizes -= {x.embedding_dim for x in self.model.modules() if isinstance(x, nn.Embedding)}
        found = [path for path, x in floats.items() if x.ndim > 1 and x.shape[-1] in sizes]
        named = "logits" in floats and floats["logits"].shape[-1:].numel() > 1
        return "logits" if named else next(iter(found), None)

    def _losses(
        self, output: Any, path: str, actual: Tensor, one: Simulated, rows: Tensor
    ) -> list[float]:
        """The candidate's, the true one, and that of each run. Nothing where there is no loss."""
        if (own := self.loss) is not None:
            dtype = torch.promote_types(actual.dtype, torch.float32)

            def loss(x: Tensor) -> float:
                return float(
                    own(replaced(output, {path: x.to(tensors_of(output)[path].device, dtype)}))
                )

            try:
                found = _each(loss, actual, one)
            except RuntimeError:  # It takes logits of the model's own dtype only.
                found = []
            # One that only reads the output's own loss does not see these logits.
            if len(set(found)) > 1:
                return found
        if (targets := self._targets(output, one.exact, rows)) is None:
            return []
        return _each(lambda x: _cross_entropy(x, targets), actual, one)

    def _targets(self, output: Any, exact: Tensor, rows: Tensor) -> Tensor | None:
        """The labels, shifted if the model's own loss shifts them; or else each next token."""
        given = by_name(self.model, self.arguments.args, self.arguments.kwargs)
        fitting = {
            name: x.cpu()
            for name, x in given.items()
            if is_dense(x)
            and x.dtype == torch.int64
            and x.shape == rows.shape
            and "mask" not in name
        }
        labels = fitting.get("labels", fitting.get("targets"))
        tokens = next(iter(fitting.values()), None) if labels is None else labels
        if tokens is None or tokens.max() >= exact.shape[-1]:
            return None
        ways = [] if labels is None else [labels.where(rows, _IGNORED)]
        if tokens.ndim > 1:
            shifted = F.pad(tokens.where(rows, _IGNORED)[..., 1:], (0, 1), value=_IGNORED)
            ways.append(shifted.where(rows, _IGNORED))
        ways = [x for x in ways if (x >= 0).any()]
        scalars = [x for x in tensors_of(output).values() if is_dense(x) and not x.ndim]
        if len(ways) > 1 and scalars:
            return min(ways, key=lambda x: abs(_cross_entropy(exact, x) - float(scalars[0])))
        return next(iter(ways), None)


def _is_settled(found: EndToEnd) -> bool:
    """Whether more runs, with their narrower limits, would say nothing new."""
    distances = [x.deviations for x in found.changed]
    if found.loss_difference and found.loss_deviation:
        distances.append(abs(found.loss_difference) / found.loss_deviation)
    usual = found.kl <= _USUAL_KL * found.expected_kl and max(distances, default=0) <= _USUAL
    return found.verdict == "noise" and usual and found.max_kl <= _LOOSE * found.expected_kl


def _each(loss: Loss, actual: Tensor, one: Simulated) -> list[float]:
    return [loss(actual), loss(one.exact), *(loss(one.exact + x) for x in one.errors)]


def _cross_entropy(logits: Tensor, targets: Tensor) -> float:
    step = max(_PIECE // logits.shape[-1], 1)
    targets = targets.flatten().clamp_min(-1).to(logits.device)
    parts = zip(logits.flatten(0, -2).split(step), targets.split(step), strict=True)
    total = sum(F.cross_entropy(x.double(), y, ignore_index=-1, reduction="sum") for x, y in parts)
    return float(total / (targets >= 0).sum())


def _judged(
    actual: Tensor,
    one: Simulated,
    rows: Tensor,
    losses: list[float],
    rate: float,
    unfollowed: set[str],
) -> EndToEnd:
    """The KL divergence, the changed tokens and the loss each get a third of `rate`."""
    width, runs = actual.shape[-1], len(one.errors)
    places = rows.flatten().nonzero().flatten()
    given, exact, errors = (
        actual.reshape(-1, width),
        one.exact.reshape(-1, width),
        one.errors.view(runs, -1, width),
    )
    kl, flips, products, changed = 0.0, 0, [], []
    for part in places.split(max(_PIECE // width, 1)):
        truth, own, noise = exact[part].double(), given[part].double(), errors[:, part].float()
        chances = truth.softmax(-1)
        kl += _divergence(chances, own - truth)
        top, picked = truth.argmax(-1), own.argmax(-1)
        flips += int(((truth.float() + noise).argmax(-1) != top).sum())
        for i in (picked != top).nonzero().flatten().tolist():
            pair = noise[:, i, top[i]] - noise[:, i, picked[i]]
            # As in each module's comparison, the row's variance helps out so few runs.
            deviation = float(pair.square().mean().maximum(2 * noise[:, i].var(-1).mean()).sqrt())
            gap = float(truth[i, top[i]] - truth[i, picked[i]])
            position = tuple(map(int, np.unravel_index(int(part[i]), rows.shape)))
            distance = gap / deviation if deviation else math.inf if gap else 0.0
            changed.append(Changed(position, int(picked[i]), int(top[i]), gap, distance))
        # A small KL divergence is half the errors' variance under the true distribution.
        weights = chances.float()
        noise.sub_((noise * weights).sum(-1, keepdim=True)).mul_(weights.div(2).sqrt_())
        products.append(torch.einsum("arv,brv->rab", noise, noise).double().cpu())
    count = max(len(places), 1)
    expected, most = _limit(torch.cat(products).numpy() / count, rate / 3)
    kl, faults = kl / count, []
    if not kl <= most:
        faults.append(
            f"the KL divergence is {kl / (expected or math.nan):.3g} times the expected one"
        )
    if far := [x for x in changed if x.deviations > quantiles.student(runs, rate / 3 / count)]:
        faults.append(f"the top-1 token changes at {list(far[0].position)}, far from a tie")
    difference = spread = None
    if losses:
        difference, *simulated = (x - losses[1] for x in (losses[0], *losses[2:]))
        spread = math.sqrt(sum(x * x for x in simulated) / runs)
        # A loss in float32 has that format's own error.
        if abs(difference) > quantiles.student(runs, rate / 3) * spread + abs(losses[1]) * 2.0**-21:
            faults.append("the loss is further off than rounding takes it")
    verdict: Any = "noise" if not faults else "unclear" if unfollowed else "suspect"
    cause = "; ".join(faults) + f", but {', '.join(sorted(unfollowed))} is not simulated" * (
        verdict == "unclear"
    )
    return EndToEnd(
        verdict,
        cause,
        len(places),
        kl,
        expected,
        most,
        (*changed,),
        flips / runs,
        difference,
        spread,
    )


def _divergence(chances: Tensor, error: Tensor) -> float:
    """Summed over the rows, in a form that keeps its digits where it is tiny."""
    error = error.where(chances > 0, 0)
    error = error - (chances * error.nan_to_num(neginf=0, nan=math.nan)).sum(-1, keepdim=True)
    near = (chances * (error.expm1() - error)).sum(-1).log1p()
    return float(near.nan_to_num(math.inf, math.inf).sum())


def _limit(products: np.ndarray, rate: float) -> tuple[float, float]:
    """The mean of a sum of squares, and its limit, from each row's inner products between runs.

    For independent runs a, b and c, (a.b)^2 estimates the sum of the squared eigenvalues, and
    (a.b)(b.c)(c.a) that of their cubes. The ratio of the two sets the tail, as in Pearson's fit.
    """
    runs, products = products.shape[1], np.nan_to_num(products)
    means, pairs = np.einsum("raa->r", products) / runs, ~np.eye(runs, dtype=bool)
    if not (mean := float(means.sum())):
        return 0.0, 0.0
    own, apart = ((products[:, pairs] / mean) ** 2).mean(1), products.sum(0) * pairs / mean
    squares = max(float((apart[pairs] ** 2).mean()), float(own.sum()), 1e-300)
    cubes = float(np.trace(apart @ apart @ apart)) / math.perm(runs, 3)
    # With the standard error of so few triples.
    largest = max(cubes, 0) / squares + math.sqrt(squares / math.comb(runs, 3))
    largest = max(largest, float((own * mean / np.maximum(means, 1e-300)).max()))
    return mean, round_up(mean * most_squares(1.0, squares, largest, runs, rate))
