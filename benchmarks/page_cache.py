"""Removing files from the page cache, so that a benchmark reads them from the disk."""

import os
from pathlib import Path


def evict(*files: Path) -> None:
    for file in files:
        with file.open("rb") as opened:
            # The kernel drops only the pages that have been written out.
            os.fsync(opened)
            if hasattr(os, "posix_fadvise"):
                os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
