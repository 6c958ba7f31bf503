"""Keeps the bulk of a long recording in temporary files, so that it takes no memory until read."""

import ctypes
import mmap
import tempfile
from contextlib import ExitStack
from itertools import count
from typing import IO

import torch
from torch import Tensor

# So many bytes stay in memory, and each file then takes at least as many.
_ROOM = 2**28
# A smaller tensor would not fill a page.
_SMALLEST = 2**12
# glibc keeps the gaps between live tensors, which come to as much again, until it is asked. Pages
# that it gives back have to be faulted in anew, so it is asked this seldom.
_TRIM, _TRIM_EVERY = getattr(ctypes.pythonapi, "malloc_trim", None), 16


class Spill(ExitStack):
    """The tensors map the files, and stay valid after it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self._held, self._releases = 0, count(1)
        self._maps: list[mmap.mmap] = []
        self._file: IO[bytes] | None = None

    def kept(self, x: Tensor) -> Tensor:
        """A contiguous tensor on the CPU, or the same values in a file."""
        self._held += x.nbytes
        if self._held <= _ROOM or x.nbytes < _SMALLEST:
            return x
        if self._file is None or self._file.tell() + x.nbytes > len(self._maps[-1]):
            self._file = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            self._file.truncate(size := max(x.nbytes, _ROOM))
            self._maps.append(mmap.mmap(self._file.fileno(), size))
        start = self._file.tell()
        # A full disk makes this raise, where a write through the map would kill the process.
        self._file.write(x.view(-1).view(torch.uint8).numpy().data)
        self._file.seek(-x.nbytes % _SMALLEST, 1)
        self._file.flush()
        self.release()
        flat = torch.frombuffer(self._maps[-1], dtype=x.dtype, count=x.numel(), offset=start)
        return flat.view(x.shape)

    def release(self) -> None:
        """Give back the pages that have been read. Windows does so only when it needs them."""
        for one in self._maps if hasattr(mmap, "MADV_DONTNEED") else ():
            one.madvise(mmap.MADV_DONTNEED)
        if _TRIM and not next(self._releases) % _TRIM_EVERY:
            _TRIM(0)
