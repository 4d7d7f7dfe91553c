"""Tunes Python's garbage collector for a process that makes rows by the hundred thousand."""

import gc

YOUNG_OBJECTS = 20_000


def tune() -> None:
    """Call it once the modules are loaded. They never become garbage, so no collection need look at them again."""
    gc.freeze()
    gc.set_threshold(YOUNG_OBJECTS)
