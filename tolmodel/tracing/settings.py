"""torch's precision flags, read at the moment that an op runs."""

from typing import Any

import torch

from tolmodel.formats import Format, bf16, tf32


def operand_format(op: str, device: str) -> Format | None:
    """What a float32 "matmul" or "conv" may cut its operands to, on a "cpu" or a "gpu"."""
    backends: Any = torch.backends
    gpu = backends.cuda.matmul if op == "matmul" else backends.cudnn
    # Each of torch's two sets of switches refuses to be read once the other has been set.
    if hasattr(backends, "fp32_precision"):
        flags = (
            getattr(backends.mkldnn, op)
            if device == "cpu"
            else getattr(gpu, "conv", gpu)
            if op == "conv"
            else gpu
        )
        return {"tf32": tf32, "bf16": bf16}.get(flags.fp32_precision)
    if device == "cpu":
        return bf16 if op == "matmul" and torch.get_float32_matmul_precision() == "medium" else None
    return tf32 if gpu.allow_tf32 else None
