"""The host's lock directory: a lock per GPU, and a notice from each holder and each waiter.

Both kinds of file count only while a process has them flocked, so nothing needs cleaning up after a
crash. There is no lock around the whole directory, since a suspended process could keep it.
"""

import contextlib
import fcntl
import json
import os
import time
from dataclasses import dataclass

from orchestrator.base.wording import format_duration
from orchestrator.errors import KorchError

# Not under TMPDIR, which differs between users and between queue jobs.
DEFAULT_DIRECTORY = "/tmp/korch-gpu-locks"
# A waiter that has not looked for this long is suspended, and must not hold up those behind it.
ATTENTIVE_SECONDS = 10.0
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_RDWR | os.O_CREAT | os.O_EXCL


@dataclass(frozen=True)
class Notice:
    """Says that a run holds some GPUs, or waits for any of them."""

    run: str  # the same in all notices of one pool or one `korch run`
    waiting: bool
    gpus: list[str]  # names of locks
    user: str
    pid: int
    label: str
    since: float
    sharing: int = 1  # the most jobs, its own included, that it tolerates on a GPU
    needs: int = 1  # of a waiter: GPUs that it needs at once
    wants: int = 1  # of a waiter: GPUs that it could use

    def __str__(self) -> str:
        label = "".join(letter if letter.isprintable() else "?" for letter in f"{self.user}: {self.label}")
        return f"{label} (pid {self.pid}, for {format_duration(time.time() - self.since)})"


class PostedNotice:
    """A notice of ours. It stands until every process that has `descriptor` has closed it."""

    def __init__(self, directory: str, notice: Notice) -> None:
        self.notice = notice
        self._path = os.path.join(directory, f"{os.urandom(8).hex()}.notice")
        self._size = 0
        self.descriptor = os.open(draft := f"{self._path}.draft", _CREATE)
        try:
            os.fchmod(self.descriptor, 0o644)
            fcntl.flock(self.descriptor, fcntl.LOCK_EX)
            self.update(notice)
            os.rename(draft, self._path)
        except BaseException:
            os.close(self.descriptor)
            os.unlink(draft)
            raise

    def update(self, notice: Notice) -> None:
        """Also shows, by the file's time, that a waiter is attentive."""
        self.notice = notice
        # Padded, so that one write replaces all of the old text.
        self._size = os.pwrite(self.descriptor, json.dumps(vars(notice)).encode().ljust(self._size), 0)

    def close(self) -> None:
        os.close(self.descriptor)
        _read_notice(self._path)  # removes the file, unless a job still has it


class LockDirectory:
    def __init__(self) -> None:
        self.path = os.path.abspath(os.environ.get("KORCH_LOCK_DIR") or DEFAULT_DIRECTORY)

    def try_lock(self, name: str, *, shared: bool) -> int | None:
        """A descriptor that holds the GPU. Close it to release: LOCK_UN would release the job's too."""
        try:
            descriptor = self._open_lock(os.path.join(self.path, f"{name}.lock"))
        except OSError as error:
            raise self._unusable(error) from None
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return None
            raise self._unusable(error) from None
        # Cleaners of /tmp go by age, and a new file of this name would be a different lock.
        with contextlib.suppress(OSError):
            os.utime(descriptor)
        return descriptor

    def post(self, notice: Notice) -> PostedNotice:
        try:
            self._create()
            return PostedNotice(self.path, notice)
        except OSError as error:
            raise self._unusable(error) from None

    def notices(self) -> list[Notice]:
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._unusable(error) from None
        found = (_read_notice(os.path.join(self.path, name)) for name in names if name.endswith(".notice"))
        return sorted(filter(None, found), key=lambda notice: notice.since)

    def _create(self) -> None:
        if not os.path.isdir(self.path):
            os.makedirs(self.path, exist_ok=True)
            with contextlib.suppress(PermissionError):  # another user has just made it
                os.chmod(self.path, 0o1777)

    def _open_lock(self, path: str) -> int:
        # With fs.protected_regular, O_CREAT fails on another user's file in a sticky directory.
        with contextlib.suppress(FileNotFoundError):
            return os.open(path, _READ)
        self._create()
        try:
            descriptor = os.open(path, _CREATE)
        except FileExistsError:
            return os.open(path, _READ)
        os.fchmod(descriptor, 0o666)
        return descriptor

    def _unusable(self, error: OSError) -> KorchError:
        return KorchError(
            f"cannot keep GPU locks in {self.path}: {error.strerror}. It must be a directory on a local disk "
            "with mode 1777. Mend it, or set KORCH_LOCK_DIR to such a directory for everyone on this host."
        )


def granted_share() -> str | None:
    """The id of the SLURM job that we are in, if it was given shards or an MPS share of its cards."""
    shards = os.environ.get("SLURM_SHARDS_ON_NODE", "0") not in ("", "0")
    shared = shards or "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE" in os.environ
    return os.environ.get("SLURM_JOB_ID") if shared else None


def lock_name(uuid: str) -> str:
    """A korch inside a `korch run` job divides that job's GPUs, and must not wait for its own parent."""
    depth = os.environ.get("KORCH_HELD_GPUS", "").split(",").count(uuid)
    # Jobs that the scheduler has put on one card do not wait for each other.
    share = f".job{job}" if (job := granted_share()) else ""
    return (uuid + share).replace("/", "_") + ".inner" * depth


def _read_notice(path: str) -> Notice | None:
    try:
        descriptor = os.open(path, _READ)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.unlink(path)  # its owner is gone, and its name is never used again
    except BlockingIOError:
        # The second reading is for one that met an update half-way.
        notice = parse_notice(os.pread(descriptor, 1 << 16, 0)) or parse_notice(
            os.pread(descriptor, 1 << 16, 0)
        )
        if notice and not (
            notice.waiting and time.time() - os.fstat(descriptor).st_mtime > ATTENTIVE_SECONDS
        ):
            return notice
    except OSError:
        pass  # only its own user may remove it
    finally:
        os.close(descriptor)
    return None


def parse_notice(text: bytes) -> Notice | None:
    """Other users may run other versions of korch, so fields that this one does not know are skipped."""
    try:
        fields = json.loads(text)
        return Notice(
            run=str(fields["run"]),
            waiting=bool(fields["waiting"]),
            gpus=[str(name) for name in fields["gpus"]],
            user=str(fields["user"]),
            pid=int(fields["pid"]),
            label=str(fields["label"]),
            since=float(fields["since"]),
            sharing=max(1, int(fields["sharing"])),
            needs=int(fields["needs"]),
            wants=int(fields["wants"]),
        )
    except (ValueError, KeyError, TypeError, OverflowError):
        return None
