"""`pytest --tolmodel-audit` on tests that ship with scipy: outcomes, added time and findings.

python -m benchmarks.plugin_audit [--repeats N] [MODULE ...]
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

MODULES = [
    "scipy.linalg.tests.test_matfuncs",
    "scipy.integrate.tests.test_quadrature",
    "scipy.fft.tests.test_fftlog",
    "scipy.interpolate.tests.test_polyint",
    "scipy.special.tests.test_logsumexp",
    "scipy.signal.tests.test_windows",
]


def run(folder, modules, *options):
    """Each test's outcome, and the CPU seconds of the whole process."""
    command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", *options, "--pyargs", *modules]
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    cases = ElementTree.parse(folder / "out.xml").iter("testcase")
    return [(case.get("name"), *(child.tag for child in case)) for case in cases], seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    plain, audited = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for _ in range(arguments.repeats):
            plain.append(run(folder, arguments.modules))
            audited.append(run(folder, arguments.modules, "--tolmodel-audit-json=audit.json"))
        record = json.loads((folder / "audit.json").read_text())

    for it in record["findings"]:
        print(f"{it['kind']:17}{Path(it['file']).name}:{it['line']}  {it['message']}")
    same = all(outcomes == plain[0][0] for outcomes, _ in plain + audited)
    before, after = (min(seconds for _, seconds in runs) for runs in (plain, audited))
    sites = record["assertions"]
    print(f"{len(plain[0][0]):,} tests, {'the same' if same else 'DIFFERENT'} outcomes")
    print(f"{sum(site['calls'] for site in sites):,} calls on {len(sites)} lines")
    print(f"findings: {dict(Counter(it['kind'] for it in record['findings']))}")
    print(f"CPU time {before:.1f} s, audited {after:.1f} s: {after / before - 1:+.0%}")
    sys.exit(not same)


if __name__ == "__main__":
    main()
