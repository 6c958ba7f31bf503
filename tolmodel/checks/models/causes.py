"""What a module's error looks like, and so what most likely made it."""

import math

import torch
from torch import Tensor, nn

from tolmodel.checks.models.comparison import Comparison
from tolmodel.checks.models.outputs import is_dense
from tolmodel.checks.models.replay import Simulated
from tolmodel.formats import Format, as_format, bf16, fp16, fp32, tf32

# A pattern is named if it accounts for this share of the squared error beyond rounding.
_MOST = 0.9
# A pattern fitted to each row or column needs this many values in each, or it would fit anything.
_ENOUGH = 4
_TF32 = "TF32 (if that is meant, state input_precision='tf32')"
_NARROW = tuple(map(as_format, ("float8_e5m2", "float8_e4m3fn", bf16, fp16)))


def likeliest(found: Comparison, actual: Tensor, one: Simulated, given: Tensor | None) -> str:
    """A clause about the recorded tensor `actual`. `given` is the module's input."""
    if found.broken:
        count = f"{found.broken:,} of its values are"
        if found.exact.abs().max() > one.format.max or one.exact.abs().max() > one.format.max:
            return f"{count} infinite or NaN: the true ones overflow {one.format}"
        if actual.isfinite().all():
            return f"{count} finite where the model's are masked or infinite"
        return f"{count} infinite or NaN where the true ones are not: a step inside overflows"
    if given is not None and given.shape == actual.shape and (given == actual).all():
        return "it returns its input unchanged: it is skipped"
    if not actual.any():
        return "it is all zeros"
    return (
        _stored_narrow(found, actual, one.format)
        or _reordered(found)
        or _scaled(found, one)
        or _confined(found)
        or _patterned(found)
        or _by_size(found, one)
    )


def _stored_narrow(found: Comparison, actual: Tensor, own: Format) -> str:
    sample = actual.flatten()[:: max(actual.numel() // 4096, 1)].double().cpu().numpy()
    for fmt in _NARROW:
        fits = fmt.precision < own.precision and (fmt.round(sample) == sample).all()
        if fits and found.relative <= fmt.eps:
            return f"its values are all {fmt} numbers: it passes through {fmt}"
    return ""


def _explains(found: Comparison, pattern: Tensor, *axes: int) -> bool:
    """Whether multiples of `pattern`, each constant along `axes`, account for the error."""
    error, pattern = found.error / found.deviation, pattern / found.deviation
    size = pattern.square().sum(axes, keepdim=True).clamp_min(1e-300)
    factor = (error * pattern).sum(axes, keepdim=True) / size
    total, left = float(error.square().sum()), float((error - factor * pattern).square().sum())
    noise = min(total / found.ratio**2, total)
    return total - left >= _MOST * (total - noise) > 0


def _scaled(found: Comparison, one: Simulated) -> str:
    weighted = found.exact / found.deviation.square()
    gain = float((found.error * weighted).sum() / (found.exact * weighted).sum())
    # Under much noise, only the test of the gain fails. An unrelated output has a gain of -1.
    faint = found.test == "gain" and abs(gain) < 0.5 and found.ratio < 3
    if not (faint or _explains(found, found.exact, 0, 1)):
        return ""
    size = f"it is {1 + gain:.{max(2 - math.floor(math.log10(abs(gain))), 2)}f} times the true one"
    # Truncating two factors takes 0.7 eps from their product.
    if one.unit <= fp32.unit_roundoff and 0.25 < -gain / tf32.eps < 1:
        return f"{size}: a wrong scale, or operands truncated to {_TF32}"
    return f"{size}: a wrong scale"


def _confined(found: Comparison) -> str:
    squares = (found.error / found.deviation).square()
    for name, axis in (("rows (all axes but the last, flattened)", 1), ("columns", 0)):
        sums = squares.mean(axis)
        # Five deviations in the root mean square.
        wrong = (sums > 25).nonzero().flatten()
        if 0 < len(wrong) <= len(sums) / 2 and sums[wrong].sum() >= _MOST * (sums - 1).sum():
            if sums.median() > 1:
                continue
            listed = ", ".join(map(str, wrong[:6].tolist())) + ", ..." * (len(wrong) > 6)
            return (
                f"only {len(wrong)} of its {len(sums):,} {name} are far off ({listed}): "
                "a mask, an index or the edge of a tile"
            )
    return ""


def _patterned(found: Comparison) -> str:
    rows, width = found.exact.shape
    ones = torch.ones_like(found.exact).where(found.exact != 0, 0)
    for enough, pattern, axis, words in (
        (rows, ones, 0, "every row is off by the same vector: a bias is missing or wrong"),
        (width, found.exact, 1, "each row is off by its own factor: a normalisation or its eps"),
        (rows, found.exact, 0, "each column is off by its own factor: a weight or channel scale"),
    ):
        if enough >= _ENOUGH and _explains(found, pattern, axis):
            return words
    return ""


def _reordered(found: Comparison) -> str:
    if found.relative < 0.5:
        return ""
    true, actual = (x.flatten().sort().values for x in (found.exact, found.exact + found.error))
    noise = float(found.deviation.norm())
    if (actual - true).norm() < noise < found.error.norm() / 10:
        return "it has the right values in another order: a transpose or a layout"
    return ""


def _by_size(found: Comparison, one: Simulated) -> str:
    relative = found.relative
    size = f"it is off by {relative:.2g} of its size"
    # One rounding errs by 0.43 u in the root mean square, and a few by up to 2 u.
    for fmt, name in (
        (fp16, f"float16 or {_TF32}"),
        (bf16, "bfloat16"),
        (_NARROW[1], "fp8"),
    ):
        if one.unit < fmt.unit_roundoff and 0.25 < relative / fmt.unit_roundoff < 2:
            return f"{size}: another formula, or values inside that pass through {name}"
    return f"{size}, with no simple pattern: another formula, weight, mask or position"


def differences(theirs: nn.Module, ours: nn.Module) -> list[str]:
    """Between the two modules' own classes, settings and weights."""
    found = []
    if (one := type(theirs).__name__) != (other := type(ours).__name__):
        found.append(f"it is a {one} in the candidate, and a {other} in the model")
    for name, value in vars(ours).items():
        given = vars(theirs).get(name, value)
        if isinstance(value, int | float | str) and type(given) is type(value) and given != value:
            found += [f"its {name} is {given!r}, not {value!r}"] * (not name.startswith("_"))
    held = dict(theirs.named_parameters(recurse=False)) | dict(theirs.named_buffers(recurse=False))
    for name, x in (*ours.named_parameters(recurse=False), *ours.named_buffers(recurse=False)):
        y = held.get(name)
        plain = y is not None and all(is_dense(z) and not hasattr(z, "device_mesh") for z in (x, y))
        if y is None or not plain or x.shape != y.shape:
            continue
        if not torch.equal(x.to(y), y):
            found.append(f"its {name} holds other values")
        elif not torch.equal(x, y.to(x)) and name in dict(ours.named_buffers(recurse=False)):
            found.append(f"its {name} is rounded to {as_format(y.dtype)}")
    return found
