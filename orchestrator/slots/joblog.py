"""A job's log, with the opening and closing lines of Kaldi's run.pl, which Kaldi's scripts parse."""

import os
import re
import time

LogPath = str | os.PathLike[str]


def write_header(path: LogPath, command: str, *, append: bool = False) -> None:
    if folder := os.path.dirname(path):
        os.makedirs(folder, exist_ok=True)
    _write(path, "a" if append else "w", f"# {command}\n# Started at {_date()}\n#\n")


def write_footer(path: LogPath, status: int, seconds: float, remark: str = "") -> None:
    """`status` is an exit code, or minus the number of the signal that ended the job."""
    ending = f"code {status}" if status >= 0 else f"code 0; signal {-status}"
    elapsed = round(seconds)
    _write(
        path,
        "a",
        (f"# {remark}\n" if remark else "") + f"# Accounting: time={elapsed} threads=1\n"
        f"# Ended ({ending}) at {_date()}, elapsed time {elapsed} seconds\n",
    )


def succeeded(path: LogPath) -> bool | None:
    """What the log says of its job; None if the job never ran or never ended."""
    endings = re.findall(r"# Ended \((code [^)]*)\)", _end(path))
    return endings[-1] == "code 0" if endings else None


def last_output(path: LogPath) -> str:
    """What the job itself wrote last."""
    return "\n".join(line for line in _end(path).splitlines() if not line.startswith("#"))


def excerpt(path: LogPath, lines: int = 20) -> str:
    """The end of a log, for an error message."""
    last = _end(path).splitlines()[-lines:]
    if not last:
        return f"Its log, {path}, is empty."
    return "\n".join([f"The end of {path}:", *(f"  {line[:300]}" for line in last)])


def _end(path: LogPath, size: int = 1 << 16) -> str:
    try:
        with open(path, "rb") as stream:
            stream.seek(max(0, stream.seek(0, os.SEEK_END) - size))
            return stream.read(size).decode(errors="replace")
    except OSError:
        return ""


def _write(path: LogPath, mode: str, text: str) -> None:
    try:
        with open(path, mode + "b") as stream:
            stream.write(os.fsencode(text))
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def _date() -> str:
    return time.strftime("%a %b %e %H:%M:%S %Z %Y")
