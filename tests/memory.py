import contextlib
import ctypes
import platform

_PERTURB = -6  # from <malloc.h>


@contextlib.contextmanager
def new_memory_holding_nans():
    """Has glibc fill what it allocates with ones, so that reading it unwritten shows."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    ctypes.CDLL(None).mallopt(_PERTURB, 256)
    try:
        yield
    finally:
        ctypes.CDLL(None).mallopt(_PERTURB, 0)
