"""The audit of one pytest session: tally the calls, gather xdist's workers, print and save."""

from __future__ import annotations

import inspect
import json
from collections import defaultdict
from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from tolmodel.suite import rewriting, summary
from tolmodel.suite.blame import Blame
from tolmodel.suite.comparisons import Call
from tolmodel.suite.derive.following import Follower
from tolmodel.suite.findings import Site, Tally
from tolmodel.suite.helpers import Helper
from tolmodel.suite.watching import Watcher

# The terminal shows this many findings of each kind, unless pytest is verbose.
_SHOWN = 10


class SuiteAudit:
    def __init__(self, config: pytest.Config, json_path: str | None, derive: bool) -> None:
        self._config = config
        self._path, self._saved = None, ""
        if json_path:
            self._path = config.invocation_params.dir / Path(json_path).expanduser()
            if self._path.is_dir():
                raise pytest.UsageError(f"--tolmodel-audit-json: {json_path} is a directory")
        self._suite: dict[Site, Tally] = defaultdict(Tally)
        self._test: dict[Site, Tally] = defaultdict(Tally)
        # What failing calls show. They may be meant to fail, so it waits for the test's outcome.
        self._failures: dict[Site, Tally] = defaultdict(Tally)
        self._coverage = summary.Coverage()
        # Of the running test: whether it has asked for equality, and its phases' outcomes.
        self._equality, self._outcomes = False, set[str]()
        self._record: dict[str, Any] = {}
        self._blame = Blame(config.rootpath)
        watcher = Watcher(self._observe, self._blame)
        config.add_cleanup(watcher.stop)
        rewriting.install(watcher)
        self._helpers = [Helper(line, watcher) for line in config.getini("tolmodel_helpers")]
        self._follower = Follower(config, lambda: watcher.thread.comparing) if derive else None

    def _observe(self, function: str, frame: FrameType, call: Call, passed: bool) -> None:
        if call.rule == "equal":
            self._equality = True
            return
        site = frame.f_code.co_filename, frame.f_lineno, function
        tally = self._test[site]
        tally.calls += 1
        tally.failed += not passed
        if call.flake_rate is not None:
            tally.derived += 1
            tally.flake_rate += call.flake_rate
        if self._follower:
            self._follower.note(site, call, passed)
        try:
            pairs = _measurer()(call)
        except Exception:
            tally.unmeasured += passed
            return
        if passed:
            tally.add(call, pairs)
        elif call.flake_rate is None:
            for seen in pairs:
                self._failures[site].add_under_ulp(call, seen)

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Module):
            self._blame.test_files.add(str(collector.path))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Calls made on import count as one test, and once: each xdist worker repeats them."""
        if getattr(self._config, "workerinput", {}).get("workerid", "gw0") != "gw0":
            self._test.clear()
        self._failures.clear()
        self._end_test()
        for helper in self._helpers:
            helper.install({getattr(item, "module", None) for item in session.items} - {None})

    # Outermost, so that deriving comes after every report and outside any time limit on the test.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, None]:
        # An inherited test is written in another file than the one that it is collected from.
        if code := getattr(inspect.unwrap(getattr(item, "function", len)), "__code__", None):
            self._blame.test_files.add(code.co_filename)
        self._equality, self._outcomes = False, set()
        with self._follower.recording() if self._follower else nullcontext():
            outcome = yield
        if self._outcomes == {"passed"} or "failed" in self._outcomes:
            self._coverage.add(item.nodeid, bool(self._test), self._equality)
        self._end_test()
        if self._follower and not outcome.excinfo:
            self._follower.derive(item.nodeid, "failed" in self._outcomes)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call":
            self._outcomes.add(report.outcome)
        if report.failed:
            for site, tally in self._failures.items():
                self._suite[site].merge(tally)
        self._failures.clear()

    def _end_test(self) -> None:
        rewriting.release()
        tallies, self._test = self._test, defaultdict(Tally)
        for site, tally in list(tallies.items()):
            tally.end_test()
            self._suite[site].merge(tally)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """An xdist worker has finished. One that crashed has no output."""
        if sent := getattr(node, "workeroutput", {}).pop("tolmodel", None):
            for site, tally in sent["tallies"]:
                self._suite[site].merge(Tally(**tally))
            self._coverage.merge(summary.Coverage(**sent["coverage"]))
            for helper in self._helpers:
                helper.found |= helper.name in sent["helpers"]
            if self._follower:
                self._follower.receive(sent["derived"])

    def pytest_sessionfinish(self) -> None:
        self._end_test()
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["tolmodel"] = {
                "tallies": [(site, asdict(tally)) for site, tally in self._suite.items()],
                "coverage": asdict(self._coverage),
                "helpers": [helper.name for helper in self._helpers if helper.found],
                "derived": self._follower and self._follower.to_send(),
            }
            return
        derived = self._follower.entry if self._follower else None
        self._record = summary.record(self._suite, self._coverage, derived, self._config.rootpath)
        self._record["helpers_not_found"] = [x.name for x in self._helpers if not x.found]
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(json.dumps(self._record, indent=1) + "\n", encoding="utf-8")
                self._saved = f"Written to {self._path}"
            except OSError as error:
                self._saved = f"Could not write {self._path}: {error}"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self._record:
            return
        limit = None if self._config.option.verbose > 0 else _SHOWN
        if self._follower:
            terminalreporter.section("tolmodel: derived pairs")
            for line in summary.derived_pairs(self._record, limit):
                terminalreporter.line(line)
        terminalreporter.section("tolmodel audit")
        for line in filter(None, [*summary.findings(self._record, limit), self._saved]):
            terminalreporter.line(line)


@cache
def _measurer() -> Callable[[Call], list[Any]]:
    """numpy is imported only at the first call, after the suite has set it up its own way."""
    from tolmodel.suite.measuring import measure

    return measure
