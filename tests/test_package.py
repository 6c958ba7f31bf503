"""The built wheel works by itself, outside the checkout, with no extras."""

import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
WITHOUT_EXTRAS = """
import sys
sys.modules.update(torch=None, matplotlib=None)
import tolmodel
assert tolmodel.__file__.startswith(sys.argv[1])
tol = tolmodel.recommend(op="sr_mean", dtype=tolmodel.bf16, n=100_000)
assert tol.rtol < 1e-4 and "Binomial" in tol.explain(full=True)
for call in (tolmodel.verify, tolmodel.plot.window):
    try:
        call(tol)
    except ImportError as error:
        print(error)
"""


def test_the_wheel_runs_the_main_job_and_names_missing_extras(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    with zipfile.ZipFile(wheel) as archive:
        assert "tolmodel/py.typed" in archive.namelist()
        archive.extractall(site)
    command = [sys.executable, "-c", WITHOUT_EXTRAS, str(site)]
    printed = subprocess.run(
        command, cwd=site, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    assert "[torch]" in printed
    assert "[plot]" in printed
