"""The pytest plugin on suites that others wrote: `python -m benchmarks.plugin_audit FOLDER`.

The first run has pip fetch the suites into FOLDER. The chosen test files use no network.
"""

import argparse
import ast
import json
import os
import re
import resource
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

GPYTORCH, TRANSFORMERS = "gpytorch-1.15.2", "transformers-5.27.1"
SEEDS = 10
# An unseen test counts as one that compares floats if its source has any of these.
COMPARES = re.compile(
    r"close|approx|gradcheck|almost|[ar]tol|sqnr|compute_error|(abs|norm)\(.* [-+] ", re.IGNORECASE
)


class Suite(NamedTuple):
    root: str
    files: list[str]
    options: tuple[str, ...] = ()
    uses_torch: bool = True


SUITES = {
    "scipy": Suite(
        "scipy",
        [
            "scipy.linalg.tests.test_matfuncs",
            "scipy.integrate.tests.test_quadrature",
            "scipy.fft.tests.test_fftlog",
            "scipy.interpolate.tests.test_polyint",
            "scipy.special.tests.test_logsumexp",
            "scipy.signal.tests.test_windows",
        ],
        ("--pyargs",),
        uses_torch=False,
    ),
    "torchao": Suite(
        "torchao",
        [
            "test/test_low_bit_optim.py",
            "test/test_utils.py",
            "test/test_model_architecture.py",
            *(
                f"test/prototype/test_{name}.py"
                for name in ("codebook_quant", "gguf_quant", "parametrization", "sparsity_utils")
            ),
        ],
        # Without the tests that compile C++ or start processes.
        (
            "-k",
            "not (compile or dtensor or FSDP or TestOptim)",
            "-o",
            "tolmodel_helpers=compute_error",
        ),
    ),
    "gpytorch": Suite(
        GPYTORCH,
        [
            "test/functions",
            *(
                f"test/kernels/test_{name}_kernel.py"
                for name in ("cosine", "linear", "periodic", "polynomial", "rq")
            ),
        ],
        # Without most of the tests that every kernel inherits, which repeat a few lines.
        ("-k", "not (getitem or active_dims or _batch_x_)"),
    ),
    "transformers": Suite(TRANSFORMERS, ["tests/test_image_transforms.py"], uses_torch=False),
}


def fetch(folder):
    pip = [sys.executable, "-m", "pip", "-q"]
    for name in (GPYTORCH, TRANSFORMERS):
        if not (folder / name).exists():
            package, version = name.split("-")
            source = ["--no-deps", "--no-binary", package, f"{package}=={version}"]
            subprocess.run([*pip, "download", "-d", folder, *source], check=True)
            shutil.unpack_archive(folder / f"{name}.tar.gz", folder)
    if not (folder / "libs").exists():
        needed = [GPYTORCH.replace("-", "=="), "linear_operator==0.6.1", "parameterized"]
        subprocess.run([*pip, "install", "--no-deps", "-t", folder / "libs", *needed], check=True)
    if not (folder / "torchao").exists():
        # torchao publishes no source package, but its wheel holds these tests.
        tests = Path(find_spec("torchao").origin).parents[1] / "test"
        shutil.copytree(tests, folder / "torchao" / "test")
    (folder / "scipy").mkdir(exist_ok=True)


def run(folder, suite, *options):
    """Each test's outcome, and the CPU seconds of the whole process."""
    report = folder / "out.xml"
    command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *suite.options]
    path = os.pathsep.join(map(str, (folder / "libs", Path(__file__).parents[1].resolve())))
    # The first run caches each mode's bytecode, as on any developer's machine.
    env = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONDONTWRITEBYTECODE": ""}
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(
        [*command, *options, *suite.files],
        cwd=folder / suite.root,
        env=env,
        capture_output=True,
        text=True,
        check=False,
    )
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    cases = ElementTree.parse(report).iter("testcase")
    return [(case.get("name"), *(child.tag for child in case)) for case in cases], seconds


def source_of(test, files):
    """Of every function with the test's name. Some suites append parameters to the name."""
    name = test.partition("[")[0].rpartition("::")[2]
    found = [(x, text) for x, text in files if name == x or name.startswith(x + "_")]
    longest = max((len(x) for x, _ in found), default=0)
    return "".join(text for x, text in found if len(x) == longest)


def test_functions(folder, suite):
    if "--pyargs" in suite.options:
        paths = [Path(find_spec(name).origin) for name in suite.files]
    else:
        given = [folder / suite.root / name for name in suite.files]
        paths = [x for path in given for x in (path.glob("*.py") if path.is_dir() else [path])]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    return [(x.name, ast.unparse(x.body)) for x in nodes if isinstance(x, ast.FunctionDef)]


def audit(folder, name, repeats):
    suite, saved = SUITES[name], folder / f"{name}.json"
    plain, audited = [], []
    for _ in range(repeats):
        plain.append(run(folder, suite))
        audited.append(run(folder, suite, f"--tolmodel-audit-json={saved}"))
    record = json.loads(saved.read_text())
    outcomes = plain[0][0]
    same = all(found == outcomes for found, _ in plain + audited)
    before, after = (min(seconds for _, seconds in runs) for runs in (plain, audited))
    functions = test_functions(folder, suite)
    missed = [x for x in record["unseen_tests"] if COMPARES.search(source_of(x, functions))]
    seen = record["tests"] - len(record["unseen_tests"])

    print(f"{name}: {record['tests']:,} tests ran, with {'the same' if same else 'OTHER'} outcomes")
    print(f"  seen: {seen:,} of the {seen + len(missed):,} that compare floats")
    for test in dict.fromkeys(test.partition("[")[0] for test in missed):
        print(f"    not {test}")
    print(f"  CPU time {before:.1f} s, audited {after:.1f} s: {after / before - 1:+.0%}")
    print(f"  findings: {dict(Counter(it['kind'] for it in record['findings']))}")
    for it in record["findings"]:
        if it["kind"] == "cannot_fail":
            print(f"    {Path(it['file']).name}:{it['line']}  {it['message']}")
    return outcomes if same else None


def derive(folder, name, outcomes):
    suite, saved = SUITES[name], folder / f"{name}-derived.json"
    found, seconds = run(folder, suite, "--tolmodel-derive", f"--tolmodel-audit-json={saved}")
    sites = json.loads(saved.read_text())["assertions"]
    derived = [site for site in sites if site["derived"]]
    words = "the same" if found == outcomes else "OTHER"
    print(f"  derived: {len(derived)} of {len(sites)} lines, in {seconds:.0f} s; {words} outcomes")
    reasons = Counter(re.sub(r"\d[\d.e+-]*", "N", x["reason"]) for x in sites if x["reason"])
    for reason, count in reasons.most_common():
        print(f"    {count:3} {reason}")
    if not derived:
        return found == outcomes
    shares = folder / "used.json"
    run(folder, suite, "-p", "benchmarks.reseeded", f"--reseed={saved},{shares},{SEEDS}")
    used = json.loads(shares.read_text())
    failing = {line: max(each) for line, each in used.items() if max(each) > 1}
    calls, worst = sum(map(len, used.values())), max(map(max, used.values()))
    print(f"  on {SEEDS} fresh seeds: {len(used)} lines, {calls:,} comparisons, at most", end=" ")
    print(f"{worst:.2f} of the band; failing: {failing or 'none'}")
    return found == outcomes and not failing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-derive", action="store_true")
    arguments = parser.parse_args()
    (folder := arguments.folder.resolve()).mkdir(parents=True, exist_ok=True)
    fetch(folder)
    good = True
    for name in arguments.suites:
        outcomes = audit(folder, name, arguments.repeats)
        good &= outcomes is not None
        if SUITES[name].uses_torch and not arguments.no_derive:
            good &= derive(folder, name, outcomes)
    sys.exit(not good)


if __name__ == "__main__":
    main()
