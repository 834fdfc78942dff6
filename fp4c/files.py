"""Writing files whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fp4c.errors import Error


@contextmanager
def staged(folder: Path, last: str | None = None) -> Iterator[Path]:
    """Yield a scratch folder. If the block succeeds, each file in it is renamed to the same place under `folder`.

    The file called `last` goes after the others, so an index never names a file that is not there yet.
    Other files in `folder` are left alone.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".fp4c-", dir=folder) as name:
            yield Path(name)
            for file in sorted(filter(Path.is_file, Path(name).rglob("*")), key=lambda file: file.name == last):
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                destination = folder / file.relative_to(name)
                destination.parent.mkdir(parents=True, exist_ok=True)
                file.replace(destination)
    except OSError as error:
        raise Error(f"Cannot write to {folder}: {error.strerror}. Choose a writable folder with free space.") from error
