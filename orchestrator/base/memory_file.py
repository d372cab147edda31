"""A file with no name in any directory, which the kernel frees when its last user has gone."""

import ctypes
import errno
import os

_MFD_CLOEXEC = 1


def open_memory_file(label: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(label)
    # conda's Python is built against a glibc that is too old to have it.
    create = getattr(ctypes.CDLL(None, use_errno=True), "memfd_create", None)
    descriptor: int = create(os.fsencode(label), _MFD_CLOEXEC) if create else -1
    if descriptor < 0:
        code = ctypes.get_errno() if create else errno.ENOSYS
        raise OSError(code, os.strerror(code))
    return descriptor
