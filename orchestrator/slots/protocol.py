"""What a pool and a worker say to each other: JSON, one message a line, its kind under the key "korch".

pool to worker   job        id, lane, payload, log, splits, hang_timeout, crashes
worker to pool   ready      host, device
                 heartbeat  id
                 done       id, result, seconds (by phase), gauges
                 failed     id (null if the device could not be opened), error
"""

import json
import os
from typing import Any

from orchestrator.errors import DamagedFileError, KorchError

Message = dict[str, Any]


class DeviceBusyError(Exception):
    """The device refused a context. A new process may get one."""


class OutOfMemoryError(Exception):
    """The job does not fit beside the others on its device, or with minibatches of this size."""


class DeviceLostError(Exception):
    """The device no longer works. The job can run on another."""


class DeviceUnusableError(Exception):
    """No process can start on the device, for a lack in its driver or in the build of torch."""


class JobCrashedError(Exception):
    """Stands, in the pool's process, for any other exception or for the death of the worker."""


_PLAIN_ERRORS = (DeviceBusyError, OutOfMemoryError, DeviceLostError, DeviceUnusableError, KorchError)


def encode(kind: str, **fields: Any) -> bytes:
    # The first newline ends whatever a library has left unfinished on the stream.
    return b"\n" + json.dumps({"korch": kind, **fields}).encode() + b"\n"


def decode(line: bytes) -> Message | None:
    """None for a line that is no message, such as a greeting from a library or a login script."""
    if not line.startswith(b'{"korch": '):
        return None
    try:
        message: Message = json.loads(line)
    except ValueError:
        return None
    return message


def pack_error(error: BaseException) -> dict[str, Any]:
    if isinstance(error, DamagedFileError):
        return {"kind": "DamagedFileError", "path": error.path, "text": error.problem}
    if isinstance(error, OSError):
        path = os.fsdecode(error.filename) if isinstance(error.filename, str | bytes | os.PathLike) else None
        return {"kind": "OSError", "errno": error.errno, "path": path, "text": error.strerror or str(error)}
    if isinstance(error, MemoryError):
        return {"kind": "OutOfMemoryError", "text": "the host is out of memory"}
    for kind in _PLAIN_ERRORS:
        if isinstance(error, kind):
            return {"kind": kind.__name__, "text": str(error)}
    return {"kind": "JobCrashedError", "text": f"{type(error).__name__}: {error}"}


def unpack_error(fields: dict[str, Any]) -> Exception:
    if fields["kind"] == "DamagedFileError":
        return DamagedFileError(fields["path"], fields["text"])
    if fields["kind"] == "OSError":
        if fields["errno"] is None:
            return OSError(fields["text"])
        return OSError(fields["errno"], fields["text"], fields["path"])
    kinds = {kind.__name__: kind for kind in _PLAIN_ERRORS}
    return kinds.get(fields["kind"], JobCrashedError)(fields["text"])
