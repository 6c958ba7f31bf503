"""The audit of one pytest session: tally the calls, gather xdist's workers, print and save."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from tolmodel._version import __version__
from tolmodel.suite.findings import KINDS, Tally
from tolmodel.suite.watching import Call, Watcher

# Raised when a key of the JSON is removed or changes its meaning.
FORMAT_VERSION = 1
# The terminal shows this many findings of each kind, unless pytest is verbose.
_SHOWN = 10

# File, line and function.
Site = tuple[str, int, str]


class SuiteAudit:
    def __init__(self, config: pytest.Config, json_path: str | None) -> None:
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
        self._record: dict[str, Any] = {}
        config.add_cleanup(Watcher(self._observe).stop)

    def _observe(self, function: str, frame: FrameType, call: Call, passed: bool) -> None:
        site = frame.f_code.co_filename, frame.f_lineno, function
        tally = self._test[site]
        tally.calls += 1
        tally.failed += not passed
        if call.flake_rate is not None:
            tally.derived += 1
            tally.flake_rate += call.flake_rate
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

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            for site, tally in self._failures.items():
                self._suite[site].merge(tally)
        self._failures.clear()

    def pytest_runtest_logfinish(self) -> None:
        tallies, self._test = self._test, defaultdict(Tally)
        for site, tally in list(tallies.items()):
            tally.end_test()
            self._suite[site].merge(tally)

    def pytest_collection_finish(self) -> None:
        """Calls made on import count as one test, and once: each xdist worker repeats them."""
        if getattr(self._config, "workerinput", {}).get("workerid", "gw0") != "gw0":
            self._test.clear()
        self._failures.clear()
        self.pytest_runtest_logfinish()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """An xdist worker has finished. One that crashed has no output."""
        for site, tally in getattr(node, "workeroutput", {}).pop("tolmodel", ()):
            self._suite[site].merge(Tally(**tally))

    def pytest_sessionfinish(self) -> None:
        self.pytest_runtest_logfinish()
        if hasattr(self._config, "workeroutput"):
            tallies = [(site, asdict(tally)) for site, tally in self._suite.items()]
            self._config.workeroutput["tolmodel"] = tallies
            return
        self._record = _record(self._suite, self._config.rootpath)
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_text(json.dumps(self._record, indent=1) + "\n", encoding="utf-8")
                self._saved = f"Written to {self._path}"
            except OSError as error:
                self._saved = f"Could not write {self._path}: {error}"

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._record:
            terminalreporter.section("tolmodel audit")
            limit = None if self._config.option.verbose > 0 else _SHOWN
            for line in filter(None, [*_table(self._record, limit), self._saved]):
                terminalreporter.line(line)


@cache
def _measurer() -> Callable[[Call], list[Any]]:
    """numpy is imported only at the first call, after the suite has set it up its own way."""
    from tolmodel.suite.measuring import measure

    return measure


def _record(suite: dict[Site, Tally], root: Path) -> dict[str, Any]:
    assertions = []
    findings: list[dict[str, Any]] = []
    for (file, line, function), tally in sorted(suite.items()):
        path = Path(file)
        path = path.relative_to(root) if path.is_relative_to(root) else path
        place = {"file": path.as_posix(), "line": line, "function": function}
        counts = {name: getattr(tally, name) for name in ("calls", "failed", "unmeasured")}
        assertions.append(place | counts | {"used": min(tally.used, 1.0)})
        findings += [place | finding for finding in tally.findings()]
    findings.sort(key=lambda finding: (list(KINDS).index(finding["kind"]), -finding["score"]))
    return {
        "format_version": FORMAT_VERSION,
        "tolmodel_version": __version__,
        "tolmodel_calls": sum(tally.derived for tally in suite.values()),
        "flake_rate": min(math.fsum(tally.flake_rate for tally in suite.values()), 1.0),
        "findings": findings,
        "assertions": assertions,
    }


def _table(record: dict[str, Any], limit: int | None) -> list[str]:
    lines = []
    for kind, title in KINDS.items():
        found = [finding for finding in record["findings"] if finding["kind"] == kind]
        places = [f"{finding['file']}:{finding['line']}" for finding in found[:limit]]
        width = max(map(len, places), default=0)
        lines += [f"{title} ({len(found)})"] * bool(found)
        lines += [f"  {at:{width}}  {it['message']}" for at, it in zip(places, found, strict=False)]
        if hidden := len(found) - len(places):
            lines.append(f"  and {hidden} more: -v shows all")
    sites = record["assertions"]
    calls, unread = (sum(site[name] for site in sites) for name in ("calls", "unmeasured"))
    lines.append(
        f"Findings: {len(record['findings']):,}. Calls watched: {calls:,}. Lines: {len(sites):,}."
        + f" Calls whose values could not be read: {unread:,}." * bool(unread)
    )
    if record["tolmodel_calls"]:
        lines.append(
            f"Calls with a tolmodel Tolerance: {record['tolmodel_calls']:,}. Their summed flake "
            f"rate is {record['flake_rate']:.3g} per run of the suite."
        )
    return lines
