"""Keeping other libraries' warnings and traces off the terminal."""

import ctypes
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def quiet() -> Iterator[None]:
    """torch and transformers warn of their own internals, and of optional packages, which a user cannot act on."""
    level = logging.root.manager.disable
    logging.disable(max(level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


@contextmanager
def muted() -> Iterator[None]:
    """Discard what a C library prints to standard output."""
    flush, saved = ctypes.CDLL(None).fflush, os.dup(1)
    flush(None)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 1)
        yield
    finally:
        flush(None)
        os.dup2(saved, 1)
        os.close(saved)
