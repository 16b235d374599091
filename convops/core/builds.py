"""The user's cache of compiled code. Its files get loaded, so each is private, whole, or not there."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import warnings
from pathlib import Path


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


@functools.cache
def pass_over(reason: str) -> None:
    """Says, once, why what this process compiles will not be kept."""
    warnings.warn(
        f"convops cannot use its cache, so each process compiles its kernels anew: {reason}. "
        "Mend that, or set CONVOPS_CACHE_DIR to a folder of your own.",
        RuntimeWarning,
        stacklevel=1,
    )


def folder(kind: str) -> Path | None:
    """None unless it is the user's alone: whoever can write there can run code in this process."""
    try:
        chosen = os.environ.get("CONVOPS_CACHE_DIR")
        root = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "convops"
        path = Path(root).expanduser().absolute() / kind
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except (OSError, RuntimeError) as error:  # Path.home raises the second for a user without one
        pass_over(str(error).rstrip("."))
        return None
    if status.st_uid != os.geteuid():
        pass_over(f"{path} belongs to another user")
    elif status.st_mode & 0o022:
        pass_over(f"others can write to {path}, which `chmod go-w` forbids")
    else:
        return path
    return None


def find(folder: Path, name: str) -> Path | None:
    """A file's name ends with the digest of its content, because loading a truncated library can crash."""
    for path in folder.glob(f"{name}-*"):
        with contextlib.suppress(OSError):
            if path.stem.endswith(digest(path.read_bytes())):
                return path
            path.unlink()
    return None


def publish(made: Path, folder: Path, name: str) -> Path:
    """Move a finished file into the cache by renaming, so that other processes see all of it or none."""
    return made.replace(folder / f"{name}-{digest(made.read_bytes())}{made.suffix}")
