"""Tensors in memory that the processes of one host share, and use again and again.

It is an anonymous file, which others open through the owner's `/proc/PID/fd`. So it needs no room in
/dev/shm, and the kernel frees it when the last of its users has gone, however they end.
"""

import json
import math
import mmap
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from orchestrator.base.memory_file import open_memory_file

Layout = dict[str, tuple[str, tuple[int, ...]]]
"""The dtype and the shape of each tensor."""
Address = Sequence[str]
"""A path, and the name that the memory there must have: pids and descriptors are used again."""

_ALIGNMENT = 64
# Scatters the tensors' places within a page. Else all may lie at the one distance from the heap's tensors at
# which copying is slow.
_GAP_BYTES = 25 * _ALIGNMENT
# The mark, and the length of the layout, which follows as JSON.
_HEAD_BYTES = 16


def layout_of(tensors: Mapping[str, np.ndarray[Any, Any]]) -> Layout:
    return {name: (tensor.dtype.str, tensor.shape) for name, tensor in tensors.items()}


class SharedTensors:
    def __init__(self, descriptor: int, address: Address) -> None:
        self.address = address
        memory = mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes = np.frombuffer(memory, np.uint8)
        self._head = self.bytes[:_HEAD_BYTES].view(np.int64)
        header = memory[_HEAD_BYTES : _HEAD_BYTES + int(self._head[1])]
        self.layout: Layout = {
            name: (dtype, tuple(shape)) for name, (dtype, shape) in json.loads(header).items()
        }
        self.tensors = {
            name: np.ndarray(shape, dtype, self.bytes, offset)
            for (name, (dtype, shape)), offset in zip(
                self.layout.items(), _offsets(self.layout, len(header)), strict=False
            )
        }

    @classmethod
    def create(cls, layout: Layout) -> "SharedTensors":
        """Others can attach to it for as long as the result lives."""
        name, header = f"korch-{os.urandom(8).hex()}", json.dumps(layout).encode()
        descriptor = open_memory_file(name)
        os.ftruncate(descriptor, _offsets(layout, len(header))[-1])
        os.pwrite(descriptor, np.array([0, len(header)], np.int64).tobytes() + header, 0)
        # In a container, /proc may count processes otherwise than `getpid` does.
        shared = cls(descriptor, [f"{os.path.realpath('/proc/self')}/fd/{descriptor}", name])
        weakref.finalize(shared, os.close, descriptor)
        return shared

    @property
    def mark(self) -> int:
        """A number by which its users tell each other whose turn it is. At first 0."""
        return int(self._head[0])

    @mark.setter
    def mark(self, value: int) -> None:
        self._head[0] = value


def _offsets(layout: Layout, header_bytes: int) -> list[int]:
    """Of each tensor, and of the end."""
    offsets = [0]
    sizes = (np.dtype(dtype).itemsize * math.prod(shape) for dtype, shape in layout.values())
    for size in (_HEAD_BYTES + header_bytes, *sizes):
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT + _GAP_BYTES)
    return offsets[1:]


class Attachments:
    """Keeps other processes' tensors mapped, since mapping them takes longer than copying them."""

    def __init__(self) -> None:
        self._mapped: dict[str, SharedTensors] = {}

    def get(self, address: Address) -> SharedTensors | None:
        """None if the owner has dropped them, or has died."""
        path, name = address
        self._mapped = {
            key: each for key, each in self._mapped.items() if key == name or _exists(each.address)
        }
        if name not in self._mapped:
            try:
                with open(path, "r+b", buffering=0) as file:
                    if not _exists([f"/proc/self/fd/{file.fileno()}", name]):
                        return None
                    self._mapped[name] = SharedTensors(file.fileno(), address)
            except (FileNotFoundError, ProcessLookupError, PermissionError):
                return None
        return self._mapped[name]


def _exists(address: Address) -> bool:
    try:
        return address[1] in os.readlink(address[0])
    except OSError:
        return False


def can_share() -> bool:
    """A sandbox may lack anonymous files or /proc, and a privileged interpreter hides its descriptors."""
    try:
        trial = SharedTensors.create({})
        return os.stat("/proc/self/fd").st_uid == os.geteuid() and bool(Attachments().get(trial.address))
    except OSError:
        return False
