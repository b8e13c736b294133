"""Progress bars that show on a terminal and in a notebook, and stay out of log files."""

import sys
from typing import Any

from tqdm import tqdm

from lvm import ranks


def is_watched() -> bool:
    """Return whether standard error can redraw a line, as a terminal and a notebook can."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


def progress_bar(shown: bool = True, **options: Any) -> tqdm:
    """Return a text bar, which needs no notebook widgets. Of several processes, only the first draws it."""
    return tqdm(disable=not (shown and is_watched() and ranks.index() == 0), **options)
