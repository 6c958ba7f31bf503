"""The lines that reproduce a case with `check`."""

from typing import Any

from torch import Tensor

from tolmodel.checks.sweeps.inputs import UNPRINTED, Subject
from tolmodel.checks.sweeps.trials import prepared
from tolmodel.checks.sweeps.variations import HISTORY, Case, spelled


def code(subject: Subject, case: Case) -> str:
    """Lines that run the case, where `kernel`, `fn` and `make` are those of the sweep."""
    inputs, options = prepared(subject, case)
    lines, kernel = list(inputs.lines), "kernel"
    if case.kind == HISTORY:
        other = ", other" * ("other" in inputs.tree)
        kernel = f"history.{case.steps[0].variation.change.__name__}(kernel{other})"
    named = type(inputs.tree["args"]) is dict
    spread = "**args" if named else "*args"
    shown = {name: spelled(x) for name, x in subject.options.items() if name not in UNPRINTED}
    for name in (x for x in UNPRINTED if subject.options.get(x) is not None):
        called = name != "like" and callable(subject.options[name])
        shown[name] = f"options[{name!r}]" + f"({spread}, **kwargs)" * called
    if subject.options.get("kwargs") or "**kwargs" in "".join(shown.values()):
        lines.insert(0, "kwargs = dict(options.get('kwargs', {}))")
        shown["kwargs"] = "kwargs | args" if named else "kwargs"
    elif named:
        shown["kwargs"] = "args"
    if inputs.grad_outputs:
        shown["grad_outputs"] = "grad_outputs"
    if case.name == "nonfinite":
        shown = {k: x for k, x in shown.items() if k not in ("gradients", "grad_outputs")}
        shown["ignore"] = _masks_as_code(options["ignore"])
    call = [kernel, "fn", *["*args"] * (not named), *(f"{k}={x}" for k, x in shown.items())]
    if not subject.repeats(case):
        lines.insert(0, "# make does not repeat itself for a seed. The values are in .report.args.")
    body = "\n".join([*lines, f"tolmodel.check({', '.join(call)})"])
    return "\n".join([*(line for word, line in _IMPORTS.items() if word in body), "", body])


_IMPORTS = {
    "jax.numpy.": "import jax",
    "=numpy.": "import numpy",
    "ml_dtypes.": "import ml_dtypes",
    "torch.": "import torch",
    "tolmodel.": "import tolmodel",
    "history.": "from tolmodel.checks.sweeps import history",
    "hostile.": "from tolmodel.checks.sweeps import hostile",
    "incoming(": "from tolmodel.checks.sweeps.inputs import incoming",
    "replaced(": "from tolmodel.tracing.record.trees import replaced",
}


def _masks_as_code(masks: Any) -> str:
    if isinstance(masks, Tensor):
        # Along an axis where it does not vary, one slice broadcasts.
        for axis in range(masks.ndim):
            first = masks.narrow(axis, 0, min(masks.shape[axis], 1))
            masks = first if (masks == first).all() else masks
        return f"hostile.mask({tuple(masks.shape)}, {masks.flatten().nonzero()[:, 0].tolist()})"
    if hasattr(masks, "items") or hasattr(masks, "__dataclass_fields__"):
        items = masks.items() if hasattr(masks, "items") else vars(masks).items()
        return f"{{{', '.join(f'{key!r}: {_masks_as_code(x)}' for key, x in items)}}}"
    return "None" if masks is None else f"[{', '.join(map(_masks_as_code, masks))}]"
