"""Retaining freed heap memory, without changing any setting of the allocator.

glibc returns a large freed tensor to the system, and the next allocation then takes a page fault for every 4 KB,
which often costs as much as the arithmetic. It trims only the top of its heap, so one block that stays allocated
above a free range retains that range for later tensors of any size.
"""

import ctypes
import platform
import weakref
from contextlib import suppress

import numpy as np

_BLOCK_BYTES = 16 << 20
_MAX_RESERVE_BYTES = 4 << 30


class HeapReserve:
    """Address space that stays with the process while this object lives."""

    def __init__(self) -> None:
        self._size = 0
        self._top_block: list[np.ndarray] = []  # a list, so that the finalizer can free the block

    def grow_to(self, size: int) -> None:
        size = min(size, _MAX_RESERVE_BYTES)
        if size <= self._size or platform.libc_ver()[0] != "glibc":
            return
        # glibc serves blocks of this size by mmap until one has been freed, so only the second round uses the heap.
        with suppress(MemoryError):  # under a limit on address space, the work continues without a reserve
            for _ in range(2):
                blocks = [np.empty(_BLOCK_BYTES, np.uint8) for _ in range(size // _BLOCK_BYTES + 2)]
                self._top_block[:] = [max(blocks, key=lambda block: block.ctypes.data)]
                del blocks
        if not self._size:
            weakref.finalize(self, _release_reserve, self._top_block)
        self._size = size


def _release_reserve(top_block: list[np.ndarray]) -> None:
    top_block.clear()
    ctypes.CDLL(None).malloc_trim(0)  # also releases free pages below blocks that were allocated later
