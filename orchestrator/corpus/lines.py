"""Text files as people save them: with a BOM, CRLF, blank rows, UTF-16 or gzip."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000

_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    number = 0
    try:
        with path.open("rb") as raw, _as_text(raw) as text:
            while line := text.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                _check(path, number, line)
                # A BOM stands in the middle of files that were joined with `cat`.
                if line := line.lstrip("\ufeff").strip():
                    yield number, line
    except FileNotFoundError:
        raise InputError(path, None, "no such file. Check the path.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError):
        raise InputError(path, number + 1, "the file is cut short or corrupt. Copy it again.") from None
    except OSError as error:
        raise InputError(path, None, f"cannot read it: {error.strerror}.") from None


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    if stream.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(stream, "utf-16")
    return io.TextIOWrapper(stream, "utf-8", errors="surrogateescape")


def _check(path: Path, number: int, line: str) -> None:
    if "\0" in line:
        raise InputError(path, number, "this is binary data, not text. Save the file as UTF-8 text.")
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            path, number, f"the line has over {MAX_LINE_CHARACTERS:,} characters. Put one entry on a line."
        )
    if not line.isascii() and (undecoded := _UNDECODED_BYTE.search(line)):
        byte = ord(undecoded.group()) - 0xDC00
        raise InputError(path, number, f"byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8.")
