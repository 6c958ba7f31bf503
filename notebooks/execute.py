"""Execute the notebooks with this interpreter, and store their outputs: `make notebooks`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient

FOLDER = Path(__file__).parent
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))
# These download a trained model, so the tests only read them.
DOWNLOADING = {"05-locating-a-fault"}
# Each notebook starts with no names defined. Small pictures, and no progress bars in the outputs.
_PROLOGUE = """\
%reset -f
%matplotlib inline
%config InlineBackend.print_figure_kwargs = {"dpi": 80, "bbox_inches": "tight"}
%env TQDM_DISABLE=1
%env HF_HUB_DISABLE_PROGRESS_BARS=1
__import__("warnings").filterwarnings("ignore", "IProgress not found")
"""


@contextmanager
def kernel() -> Iterator[AsyncKernelManager]:
    """One kernel for them all, as importing torch is most of a notebook's time."""
    # With no installed kernels to choose from, "python3" is the running interpreter.
    manager = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    run_sync(manager.start_kernel)(extra_arguments=["--HistoryManager.hist_file=:memory:"])
    try:
        yield manager
    finally:
        run_sync(manager.shutdown_kernel)(now=True)


def execute(path: Path, manager: AsyncKernelManager) -> nbformat.NotebookNode:
    """The notebook with fresh outputs. A cell that fails raises."""
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(_PROLOGUE))
    client = NotebookClient(
        notebook, manager, record_timing=False, store_widget_state=False, coalesce_streams=True
    )
    client.execute()
    client.kc.stop_channels()
    del notebook.cells[0]
    for count, cell in enumerate((c for c in notebook.cells if c.cell_type == "code"), 1):
        for part in (cell, *cell.outputs):
            if "execution_count" in part:
                part.execution_count = count
    notebook.metadata.language_info = {"name": "python"}
    return notebook


if __name__ == "__main__":
    with kernel() as manager:
        for path in NOTEBOOKS:
            nbformat.write(execute(path, manager), path)
