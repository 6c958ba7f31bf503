import pytest
import torch

from tolmodel.checks.kernels import expectation


@pytest.fixture(autouse=True)
def fewest_runs(monkeypatch):
    """Quick, and the hardest case for the tail."""
    monkeypatch.setattr(expectation, "_SECONDS", 0.0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
