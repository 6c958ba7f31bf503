import pytest
import torch

from tolmodel.empirical.tracing import simulation


@pytest.fixture(autouse=True)
def fewest_runs(monkeypatch):
    """As few runs as a large function gets: quick, and the hardest case for the tail."""
    monkeypatch.setattr(simulation, "_SECONDS", 0.0)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield
