import os
import subprocess
import sys

import pytest
import torch

from tolmodel.empirical.ranks import LocalRanks

SCRIPT = """
import tolmodel
tol = tolmodel.recommend("reduce_scatter", "bf16", world_size=3, numel=1000, reference="exact")
found = tolmodel.verify(tol, trials=2).devices["cpu"]
assert found.passed and 0.1 < found.used and not found.emulated, found
print(found.kernels)
"""

IN_GROUP = """
import sys, tolmodel, torch.distributed as dist, torch.multiprocessing

def rank(rank):
    dist.init_process_group("gloo", sys.argv[1], world_size=2, rank=rank)
    tol = tolmodel.recommend("all_reduce", "bf16", world_size=2, numel=1000, reference="exact")
    found = tolmodel.verify(tol, trials=2).devices["cpu"]
    assert found.passed and 0.1 < found.used and "current process group" in found.kernels[0]
    try:
        tolmodel.verify(tol, trials=1, seed=rank)
    except ValueError as error:
        print(error)
    dist.destroy_process_group()

torch.multiprocessing.start_processes(rank, nprocs=2, start_method="fork")
"""


def run(code, folder, *arguments):
    (script := folder / "script.py").write_text(code)
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command, environment = [sys.executable, script, *arguments], os.environ | loopback
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_local_ranks_start_from_a_script_with_no_main_guard(tmp_path):
    assert run(SCRIPT, tmp_path).count("gloo reduce_scatter on 3 processes") == 1


def test_an_existing_process_group_is_used(tmp_path):
    assert run(IN_GROUP, tmp_path, (tmp_path / "store").as_uri()).count("the same tolerance") == 2


def test_a_rank_that_dies_is_an_error():
    rows = torch.arange(12.0).reshape(4, 3)
    with LocalRanks() as ranks:
        assert torch.equal(ranks.run("all_reduce", rows), rows.sum(-1))
        # Rank 1 alone cannot read its share, and dies while the others wait for it.
        (ranks.folder / "rank1").unlink()
        (ranks.folder / "rank1").symlink_to(os.devnull)
        with pytest.raises(RuntimeError, match="rank died"):
            ranks.run("all_reduce", rows)
    assert ranks.launcher.returncode == 1
