"""A pytest plugin for plugin_audit.py: the derived pairs, on fresh seeds."""

import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import torch
from _pytest.runner import runtestprotocol

from tolmodel.suite import rewriting
from tolmodel.suite.blame import Blame
from tolmodel.suite.measuring import measure
from tolmodel.suite.watching import Watcher


def pytest_addoption(parser):
    parser.addoption("--reseed", metavar="AUDIT,OUT,SEEDS")


def pytest_configure(config):
    config.pluginmanager.register(Reseeded(config, *config.option.reseed.split(",")))


class Reseeded:
    def __init__(self, config, audit, out, seeds):
        sites = [x for x in json.loads(Path(audit).read_text())["assertions"] if x["derived"]]
        self.pairs = {
            (str(config.rootpath / x["file"]), x["line"], x["function"]): x["derived"]
            for x in sites
        }
        self.out, self.seeds, self.offset = Path(out), int(seeds), 0
        self.used, self.blame = defaultdict(list), Blame(config.rootpath)
        rewriting.install(Watcher(self.observe, self.blame))
        # A test that sets its own seed gets another.
        for module, name in ((torch, "manual_seed"), (np.random, "seed"), (random, "seed")):
            setattr(module, name, self.shifted(getattr(module, name)))
        torch.random.manual_seed = torch.manual_seed

    def shifted(self, seed):
        return lambda value=0: seed(value + self.offset)

    def observe(self, function, frame, call, passed):
        if pair := self.pairs.get((frame.f_code.co_filename, frame.f_lineno, function)):
            call = call._replace(atol=pair["atol"], rtol=pair["rtol"], rule="sum", least=(0, 0))
            line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            self.used[line] += [seen.used for seen in measure(call)]

    def pytest_collection_modifyitems(self, items):
        wanted = {test for pair in self.pairs.values() for test in pair["tests"]}
        items[:] = [item for item in items if item.nodeid in wanted]
        self.blame.test_files |= {str(item.path) for item in items}
        self.blame.test_files |= {file for file, _, _ in self.pairs}

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        for offset in range(1000, 1000 + self.seeds):
            self.offset = offset
            for seed in (torch.manual_seed, np.random.seed, random.seed):
                seed(0)
            runtestprotocol(item, log=False, nextitem=item.parent)
        item.session._setupstate.teardown_exact(nextitem)
        return True

    def pytest_sessionfinish(self):
        self.out.write_text(json.dumps({line: each for line, each in self.used.items() if each}))
