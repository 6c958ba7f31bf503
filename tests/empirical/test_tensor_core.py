"""The matrix units' emulator, against real cards and an independent simulator."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks import simulated_units
from tolmodel.empirical.tensor_core import accumulate
from tolmodel.formats import as_format, fp16, fp32
from tolmodel.platforms.hardware import tensor_core
from tolmodel.platforms.names import as_hardware

# Recorded by Khattak and Mikaitis (MATLAB-tensor-core), and not distributed with this project.
RECORDED = Path(__file__).parents[3] / "shared" / "recorded" / "tensor-cores.npz"


@pytest.mark.skipif(not RECORDED.exists(), reason="the recorded results are not at hand")
def test_every_result_recorded_on_a_card_is_reproduced():
    with np.load(RECORDED) as file:
        data = {name: values.astype(float) for name, values in file.items()}
    matched = 0
    for card, dtype in {tuple(name.split("/")[:2]) for name in data}:
        fmt = as_format(dtype)
        core = tensor_core(as_hardware(card), fmt)
        a, b, c, d = (data[f"{card}/{dtype}/{name}"] for name in "abcd")
        a, b = fmt.round(a, "truncate"), fmt.round(b, "truncate")
        matched += np.sum(accumulate(a, b, (fmt, fmt), core, core.stored, c.ravel()) == d.ravel())
        if fmt == fp16:
            half = accumulate(a, b, (fmt, fmt), core, fp16, fp16.round(c.ravel()))
            np.testing.assert_array_equal(half, data[f"{card}/{dtype}/d16"].ravel())
    assert matched == 9000


@pytest.mark.parametrize(("gpu", "dtype"), simulated_units.UNITS)
def test_each_unit_agrees_with_the_simulator_bit_for_bit(gpu, dtype):
    fmt, rng = as_format(dtype), np.random.default_rng(0)
    x = rng.standard_normal((2, 5, 200, 96))
    reach = min(np.log2(fmt.max) - 3, 30)
    x[:, 1] = np.abs(x[:, 1])
    x[:, 2] *= 2 ** rng.uniform(-reach, reach, x[:, 2].shape) * (rng.random(x[:, 2].shape) > 0.2)
    x[0, 3] *= fmt.smallest_normal
    x[:, 4] *= max(fmt.smallest_normal, 2**-64)
    (a, b), core = fmt.round(x), tensor_core(gpu, fmt)
    c = fp32.round(
        rng.standard_normal((5, 200)) * 2 ** rng.uniform(-30, 5, (5, 200)) * np.abs(a * b).mean(-1)
    )
    found = accumulate(a, b, (fmt, fmt), core, core.stored, c)
    np.testing.assert_array_equal(found, simulated_units.dot(gpu, dtype, a, b, c))
