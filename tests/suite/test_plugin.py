"""The plugin, in real pytest processes that run the suites in sample/."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import tolmodel

HERE = Path(__file__).parent
NUMPY, TORCH = "with_numpy.py", "with_torch.py"
LOADED = """
import sys

def pytest_terminal_summary(terminalreporter):
    terminalreporter.line(f"loaded: {sorted({'numpy', 'scipy', 'torch'} & set(sys.modules))}")
"""


def run(folder, *arguments):
    shutil.copytree(HERE / "sample", folder, dirs_exist_ok=True)
    (folder / "conftest.py").write_text(LOADED)
    command = [sys.executable, "-m", "pytest", "-q", "--junitxml=out.xml", *arguments]
    env = os.environ | {"PYTEST_ADDOPTS": ""}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    failures = {
        f"{case.get('classname')}::{case.get('name')}": re.sub(
            r"0x\w+", "", "".join(child.text for child in case)
        )
        for case in cases
    }
    saved = folder / "out" / "audit.json"
    record = json.loads(saved.read_text()) if saved.exists() else None
    return SimpleNamespace(text=done.stdout, failures=failures, record=record)


# One test for each costly process, so that no xdist worker repeats one.
def test_the_audit_finds_what_was_planted_and_changes_nothing(tmp_path):
    plain = run(tmp_path, NUMPY, TORCH)
    audited = run(tmp_path, NUMPY, TORCH, "--tolmodel-audit-json", "out/audit.json")

    # The same failures, word for word, and the same count of passes and warnings.
    def outcome(result):
        return result.failures, result.text.splitlines()[-1].partition(" in ")[0]

    assert outcome(audited) == outcome(plain)
    assert "tolmodel audit" not in plain.text
    for name, failure in plain.failures.items():
        assert bool(failure) == ("test_fails" in name)
        assert ("From tolmodel.recommend(" in failure) == ("with_a_tolerance" in name)

    planted = {
        (name, number, kind)
        for name in (NUMPY, TORCH)
        for number, line in enumerate((tmp_path / name).read_text().splitlines(), 1)
        for kind in re.findall(r"\)  # (\w+)$", line)
    }
    findings = audited.record["findings"]
    assert {(it["file"], it["line"], it["kind"]) for it in findings} == planted
    shown = re.findall(r"^  (with_\w+\.py:\d+) ", audited.text, re.MULTILINE)
    assert shown == [f"{it['file']}:{it['line']}" for it in findings]
    assert audited.record["flake_rate"] == pytest.approx(1e-6 + 1e-5 + 1e-4 + 5e-6)
    assert sum(site["unmeasured"] for site in audited.record["assertions"]) == 3


def test_xdist_gives_the_documented_json(tmp_path):
    audited = run(tmp_path, NUMPY, "-n", "2", "--tolmodel-audit-json=out/audit.json")
    # Written by a run without xdist. A change of its keys or meanings needs a new format_version.
    sample = json.loads((HERE / "audit-v1.json").read_text())
    assert audited.record.pop("tolmodel_version") == tolmodel.__version__
    del sample["tolmodel_version"]
    rounded = json.loads(
        json.dumps([audited.record, sample]), parse_float=lambda x: f"{float(x):.3g}"
    )
    assert rounded[0] == rounded[1]
    assert "From tolmodel.recommend(" in audited.failures["with_numpy::test_fails_with_a_tolerance"]


@pytest.mark.parametrize("options", [[], ["--tolmodel-audit"]])
def test_it_imports_no_library_that_the_suite_does_not(tmp_path, options):
    (tmp_path / "test_plain.py").write_text("def test_fails():\n    assert 1 == 2\n")
    result = run(tmp_path, "test_plain.py", *options)
    assert "loaded: []" in result.text
    assert ("Calls watched: 0" in result.text) == bool(options)


def test_every_lazy_name_loads_and_is_declared_for_editors():
    source = Path(tolmodel.__file__).read_text()
    for name in tolmodel.__all__:
        assert getattr(tolmodel, name) is not None
        assert name in dir(tolmodel)
        assert f"{name} as {name}" in source
