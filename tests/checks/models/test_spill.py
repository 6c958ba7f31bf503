"""A recording that is kept in files gives the same report as one in memory."""

import copy

import torch
from torch import nn

import tolmodel
from tolmodel.checks.models import spill


def test_tensors_in_files_keep_their_values_once_released_and_closed(monkeypatch):
    monkeypatch.setattr(spill, "_ROOM", 2**14)
    rng = torch.Generator().manual_seed(0)
    sizes = (4096, torch.float32), (2049, torch.bfloat16), (9000, torch.float64), (5000, torch.bool)
    given = [torch.randn(n, 1, generator=rng).relu().to(dtype) for n, dtype in sizes]
    with spill.Spill() as files:
        kept = [files.kept(x) for x in given]
    files.release()
    assert [x is y for x, y in zip(given, kept, strict=True)] == [True, False, False, False]
    assert all(map(torch.equal, given, kept))


def test_the_report_is_the_same(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).bfloat16()
    candidate, x = copy.deepcopy(model), torch.randn(64, 64).bfloat16()
    candidate[2].weight.register_hook(lambda gradient: gradient * 1.02)
    in_memory = tolmodel.locate(candidate, model, x, gradients=True)
    monkeypatch.setattr(spill, "_ROOM", 0)
    in_files = tolmodel.locate(candidate, model, x, gradients=True)
    assert in_files.first == "2"
    assert in_files.to_dict() == in_memory.to_dict()
