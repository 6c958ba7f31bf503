"""check on real torch kernels, correct and faulty."""

import json

import pytest
import torch
import torch.nn.functional as F

from tolmodel import check

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32


def layer(x, w):
    return F.gelu(x @ w)


def operands(dtype):
    return torch.randn(32, 64).to(dtype), (torch.randn(64, 48) / 8).to(dtype)


def wide(fn, change=lambda y: y, inside=fp32):
    """The kernel that keeps a wider format inside, and changes its result before the last cast."""
    return lambda *args: change(fn(*(x.to(inside) for x in args))).to(args[0].dtype)


@pytest.mark.parametrize("dtype", [bf16, fp16, fp32])
def test_correct_kernels_pass_and_use_much_of_their_limits(dtype):
    args = operands(dtype)
    check(wide(layer, inside=torch.float64), layer, *args, gradients=True)
    report = check(layer, layer, *args, gradients=True)
    assert [x.name for x in report.results] == [
        "output",
        "gradient for input 0",
        "gradient for input 1",
    ]
    assert all(0.1 < x.used <= 1 for x in report.results)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["used"] == report.used
    assert "gradient for input 1" in report.explain()


@pytest.mark.parametrize("dtype", [bf16, fp32])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_smallest_gain_fails_and_a_tenth_of_it_passes(dtype, sign):
    args = operands(dtype)
    gain = sign * check(layer, layer, *args).outputs[0].smallest_gain
    assert abs(gain) < 8 * torch.finfo(dtype).eps
    check(lambda *a: (layer(*a).double() * (1 + gain / 10)).to(dtype), layer, *args)
    with pytest.raises(AssertionError):
        check(lambda *a: (layer(*a).double() * (1 + 1.05 * gain)).to(dtype), layer, *args)
