"""Text files as people save them: with a BOM, CRLF, blank rows, UTF-16 or gzip."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import itemgetter
from pathlib import Path

from orchestrator.corpus.problems import Problems
from orchestrator.errors import InputError

MAX_LINE_CHARACTERS = 1_000_000

_BLOCK_CHARACTERS = 2**14
_ODD = re.compile("[\ufeff\udc80-\udcff]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def read_lines(path: Path, problems: Problems | None = None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, stripped, with its number."""
    return filter(itemgetter(1), enumerate(map(str.strip, read_whole_lines(path, problems)), 1))


def read_whole_lines(path: Path, problems: Problems | None = None, *, strict: bool = True) -> Iterator[str]:
    """Every line, without its end. Given `problems`, one that is not UTF-8 is noted and does not stop it.

    Unless `strict`, such a line comes as it is, for the caller to find with `encoding_fault`.
    """
    return chain.from_iterable(_read_blocks(path, problems, strict))


def encoding_fault(text: str) -> str | None:
    undecoded = None if text.isascii() else _UNDECODED_BYTE.search(text)
    return f"byte 0x{ord(undecoded.group()) - 0xDC00:02x} is not UTF-8" if undecoded else None


def _read_blocks(path: Path, problems: Problems | None, strict: bool) -> Iterator[Iterable[str]]:
    """Lines are looked at one by one only in a block that has something odd."""
    number = 0
    try:
        with path.open("rb") as raw, _as_text(raw) as text:
            while block := text.read(_BLOCK_CHARACTERS) + text.readline(MAX_LINE_CHARACTERS + 1):
                lines = block.removesuffix("\n").split("\n")
                if (
                    len(block) > MAX_LINE_CHARACTERS
                    or "\0" in block
                    or (not block.isascii() and _ODD.search(block))
                ):
                    numbered = enumerate(lines, number + 1)
                    yield (_checked(path, k, line, problems, strict) for k, line in numbered)
                else:
                    yield lines
                number += len(lines)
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


def _checked(path: Path, number: int, line: str, problems: Problems | None, strict: bool) -> str:
    if "\0" in line:
        raise InputError(path, number, "this is binary data, not text. Save the file as UTF-8 text.")
    if len(line) > MAX_LINE_CHARACTERS:
        raise InputError(
            path, number, f"the line has over {MAX_LINE_CHARACTERS:,} characters. Put one entry on a line."
        )
    # A BOM stands in the middle of files that were joined with `cat`.
    line = line.lstrip("\ufeff")
    if not (strict and (fault := encoding_fault(line))):
        return line
    problem = f"{fault}. Save the file as UTF-8."
    if problems is None:
        raise InputError(path, number, problem)
    problems.error("encoding", path, number, problem)
    return _UNDECODED_BYTE.sub("\ufffd", line)
