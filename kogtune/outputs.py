"""Check and write the output files that a user names. A write that fails leaves the old file unchanged."""

import os
from pathlib import Path

from kogtune.db.file import write_atomically
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError


def output_path(name: str | os.PathLike[str], store: Store) -> Path:
    """Return the expanded path. Raise now if it can't be written, rather than after work that may take minutes."""
    path = Path(os.path.expanduser(name))
    folder = Path(os.path.realpath(path)).parent
    if _is_store(path, store):
        raise KogtuneError(f"{path} is the store itself; name another file")
    if os.path.isdir(path):
        raise _cannot_write(path, "Is a directory")
    if not os.path.isdir(folder):
        raise _cannot_write(path, "No such file or directory")
    if _is_read_only(path) or (_is_plain(path) and _is_read_only(folder)):
        raise _cannot_write(path, "it or its folder is read-only")
    return path


def write_output(path: Path, content: bytes) -> None:
    try:
        if _is_plain(path):
            write_atomically(
                Path(os.path.realpath(path)), content, durable=True
            )  # replace a link's target, not the link
        else:
            path.write_bytes(content)
    except OSError as error:
        raise _cannot_write(path, error.strerror) from None


def _is_store(path: Path, store: Store) -> bool:
    """Return whether `path` is the store. Names match a store that doesn't exist yet, and `samefile` a hard link."""
    if os.path.realpath(path) == os.path.realpath(store.path):
        return True
    return os.path.exists(path) and store.exists() and path.samefile(store.path)


def _is_read_only(path: Path) -> bool:
    return os.path.exists(path) and not os.access(path, os.W_OK)


def _is_plain(path: Path) -> bool:
    """Return whether `path` can be replaced by a rename. A device or pipe, such as /dev/stdout, can't."""
    return os.path.isfile(path) or not os.path.exists(path)


def _cannot_write(path: Path, cause: str | None) -> KogtuneError:
    return KogtuneError(f"can't write {path} ({cause}); name another file")
