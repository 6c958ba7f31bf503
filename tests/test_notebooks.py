"""The notebooks run, and are stored with clean outputs."""

import json
import re

import nbformat
import pytest

from notebooks.execute import DOWNLOADING, NOTEBOOKS, execute, kernel

# Local folders, wall-clock stamps and widgets differ from one machine or run to the next.
LOCAL = re.compile(r"site-packages|/(home|tmp|Users|usr)/|iopub\.|jupyter\.widget|\d(it|s)/(s|it)")


@pytest.fixture(scope="module")
def manager():
    with kernel() as running:
        yield running


def kinds(notebook):
    """What each code cell shows."""
    return [
        [sorted(output.get("data", [output.get("name")])) for output in cell.outputs]
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


# One test, so that one worker starts one kernel.
def test_each_runs_and_shows_what_is_stored(manager):
    offline = [path for path in NOTEBOOKS if path.stem not in DOWNLOADING]
    assert len(offline) >= 4
    for path in offline:
        assert kinds(execute(path, manager)) == kinds(nbformat.read(path, 4)), path.name


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_stored_with_pictures_and_nothing_local(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    shown = {kind for cell in kinds(notebook) for output in cell for kind in output}
    assert "image/png" in shown
    assert "stderr" not in shown
    assert path.stat().st_size < 400_000
    text = re.sub(r'"image/png": "[^"]*"', "", json.dumps(notebook))
    assert not LOCAL.search(text)
    for link in re.findall(r"\]\(([\w-]+\.ipynb)\)", text):
        assert (path.parent / link).exists()
