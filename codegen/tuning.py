"""Choosing a kernel's tiles by timing them. A choice fixes the order of sums, so it is kept, and later runs repeat."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fp4c.codegen import cache
from fp4c.errors import Error
from fp4c.files import staged

Choice = TypeVar("Choice")

FEWEST_ROWS, MOST_ROWS = 8, 4096
MARGIN = 0.97  # of the default's time: a smaller gain may be noise


def bucket(rows: int) -> int:
    """Calls whose rows round up to the same power of two share a choice."""
    return min(max(1 << (rows - 1).bit_length(), FEWEST_ROWS), MOST_ROWS)


def fastest(problem: object, candidates: Sequence[Choice], seconds: Callable[[Choice], float]) -> Choice:
    """The one that was kept for this problem, or else the one that is fastest now. The first is the default."""
    file = cache.default_folder() / f"{cache.key((problem, candidates))}.choice"
    by_text = {repr(choice).encode(): choice for choice in candidates}
    with suppress(OSError, KeyError):
        return by_text[file.read_bytes()]
    with _locked(file.with_suffix(".lock")):
        with suppress(OSError, KeyError):  # another process may have chosen meanwhile, and all must agree
            return by_text[file.read_bytes()]
        best = min(candidates, key=lambda choice: seconds(choice) * (MARGIN if choice == candidates[0] else 1))
        with staged(file.parent) as scratch:
            (scratch / file.name).write_text(repr(best))
    return best


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    """The system drops the lock if the process is killed."""
    import fcntl  # Windows lacks it, and Triton too

    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock = file.open("a")
    except OSError as error:
        raise Error(
            f"Cannot write to {file.parent}: {error.strerror}. Set XDG_CACHE_HOME to another folder."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
