"""Where audio and features come from: files named in a list, and the files inside a pipe."""

import filecmp
import os
import re
import shlex
import subprocess
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

from orchestrator.kaldi.location import MatrixLocation

_SHELL_WORD = re.compile(r"""(?:[^\s'"\\|;&<>()]|\\.|'[^']*'|"(?:[^"\\]|\\.)*")+""")
_QUOTING = re.compile(r"""['"\\]""")
_CACHED_NAMES = 4096
# As in `ark,t:feats.ark` and `feats.ark:1234[0:9]`.
_KALDI_DRESSING = re.compile(r"\b(?:ark|scp)[a-z,]*:|:[0-9]+(?:\[[0-9:,]*\])?(?![^\s'\"|])")
_ENTRY = re.compile(r"(.+):([0-9]{1,18})")
_STDERR_LINES = 5

SLOW_SUFFIXES = (".m4a", ".mp4", ".webm", ".aac", ".wma", ".amr", ".mka", ".mkv", ".mov")
"""Such files are decoded to learn their length."""
AUDIO_SUFFIXES = (".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", *SLOW_SUFFIXES)

_Read = TypeVar("_Read")


class MissingFileError(ValueError):
    """A list names a file that is not there."""


class AmbiguousPathError(ValueError):
    """A path leads to different files from two folders."""


class FileFinder:
    """Makes the names in a list absolute. All start from one base, which is one of `folders`."""

    def __init__(self, folders: Iterable[Path], own: Iterable[Path] = (), spare: Path | None = None) -> None:
        """The list's `own` folders need not mind another that has only some of its names.

        The last folder may be `spare`: an unlikely base, which is looked at only for what the others lack.
        """
        self._folders = list(dict.fromkeys(map(os.path.realpath, folders)))
        self._own = set(map(os.path.realpath, own))
        self._spare = spare and os.path.realpath(spare)
        # How many names are under just these folders.
        self._tally: Counter[tuple[str, ...]] = Counter()
        self._has_rivals = self._ignores_rivals = False
        self._base: str | None = None
        # Archives, programs and folders recur on line after line.
        self.find = lru_cache(_CACHED_NAMES)(self._find)
        self._folders_with = lru_cache(_CACHED_NAMES)(self._find_folder)

    def from_one_base(self, read: Callable[[], _Read]) -> _Read:
        """`read` goes through the list. It does so again, with the base fixed, if the folders disagree."""
        result = read()
        bases = dict.fromkeys(base for bases in self._tally for base in bases)
        counts = {base: sum(n for each, n in self._tally.items() if base in each) for base in bases}
        whole = [base for base in bases if counts[base] == self._tally.total()]
        if not bases or (whole and not self._has_rivals):
            return result
        self._base = max(bases, key=lambda base: (counts[base], base in self._own))
        self._ignores_rivals = whole == [self._base] and self._base in self._own
        self.find.cache_clear()
        return read()

    def require(self, name: str) -> str:
        """Raises ValueError, with the cause and the fix."""
        if found := self.find(name):
            return listable(found)
        if not name:
            raise ValueError("the file name is missing. Write it on this line.")
        if os.path.isabs(name):
            raise MissingFileError(f"there is no file {name}. Correct the path.")
        raise MissingFileError(
            f"there is no file {name} under {' or '.join(self._folders)}. Correct the path."
        )

    def require_audio(self, name: str) -> str:
        """A file, or an entry of an archive."""
        if name[-1:].isdigit() and (entry := _ENTRY.fullmatch(name)) and not self.find(name):
            return f"{self.require(entry[1])}:{entry[2]}"
        return self.require(name)

    def anchor_pipe(self, command: str) -> str:
        """The same command with its files named absolutely, so that it runs from any directory."""

        def anchor(word: re.Match[str]) -> str:
            name = _file_name_in(word[0])
            found = self.find(name) if name and not os.path.isabs(name) else None
            return shlex.quote(found) if found else word[0]

        return _SHELL_WORD.sub(anchor, command)

    def _find(self, name: str) -> str | None:
        if not (paths := self._search(name)):
            return None
        path = next(iter(paths.values()))
        if "" in paths:
            return path
        rival = _first_unlike(path, paths.values()) if len(paths) > 1 else None
        if self._base is None:
            self._tally[tuple(paths)] += 1
            self._has_rivals |= rival is not None
        elif rival and not self._ignores_rivals:
            raise AmbiguousPathError(
                f"{name} may be {path} or {rival}, which differ. Write the list's paths in full."
            )
        elif self._base not in paths:
            raise MissingFileError(
                f"there is no file {name} under {self._base}, where the list's other paths start. "
                f"Restore it, or write {path} if that one is meant."
            )
        else:
            path = paths[self._base]
        # `..` after a link, such as Kaldi's `data/`, cannot be removed by spelling alone.
        if ".." in name:
            return os.path.realpath(path)
        return os.path.normpath(path) if "/./" in path or "//" in path else path

    def _search(self, name: str) -> dict[str, str]:
        """The files that a name may mean, by their base. That of an absolute path is empty."""
        if paths := self._search_exactly(name):
            return paths
        # As a shell or Windows would have it written.
        unquoted = name[1:-1] if name[:1] in ("'", '"') and name[-1] == name[0] else name
        respelt = os.path.expanduser(unquoted).replace("\\", "/")
        # macOS stores accents apart from their letters.
        spellings = [respelt, *(unicodedata.normalize(form, respelt) for form in ("NFC", "NFD"))]
        # A name is in UTF-8 on the disk too, whatever the locale says.
        on_disk = (os.fsdecode(each.encode(errors="surrogateescape")) for each in spellings)
        forms = dict.fromkeys([*spellings, *on_disk])
        return next(filter(None, (self._search_exactly(each) for each in forms if each != name)), {})

    def _search_exactly(self, name: str) -> dict[str, str]:
        if name.startswith("/"):
            return {"": name} if os.path.isfile(name) else {}
        paths: dict[str, str] = {}
        for base, start in self._folders_with(name.rpartition("/")[0]):
            if not (paths and base == self._spare) and os.path.isfile(path := start + name):
                paths[base] = path
        return paths

    def _find_folder(self, folder: str) -> list[tuple[str, str]]:
        """The bases that have this folder, each also with a slash at its end."""
        starts = ((base, os.path.join(base, "")) for base in self._folders)
        return [(base, start) for base, start in starts if os.path.isdir(start + folder)]


def _first_unlike(path: str, others: Iterable[str]) -> str | None:
    """A link or a copy is as good as the file."""
    for other in others:
        if not (other == path or os.path.samefile(path, other) or filecmp.cmp(path, other, shallow=False)):
            return other
    return None


def listable(path: str) -> str:
    """Raises ValueError for a name that `wav.scp` would read as a command, or as two lines."""
    if is_pipe(path) or path[-1].isspace() or "\n" in path or "\r" in path:
        raise ValueError(f"{path!r} has a line break, or ends in `|` or a space. Rename the file.")
    return path


def is_pipe(audio: str) -> bool:
    return audio.endswith("|")


def in_archive(audio: str) -> tuple[str, int | None]:
    """The file, and the offset if it is named as `wavs.ark:1234`."""
    if audio[-1:].isdigit() and (entry := _ENTRY.fullmatch(audio)) and not os.path.exists(audio):
        return entry[1], int(entry[2])
    return audio, None


def audio_files(audio: str) -> list[Path]:
    """The file or the archive itself, or the existing files that a pipe names."""
    if not is_pipe(audio):
        return [Path(in_archive(audio)[0])]
    names = dict.fromkeys(map(_file_name_in, _SHELL_WORD.findall(audio)))
    return [Path(name).absolute() for name in names if name and os.path.isfile(name)]


def feature_files(location: MatrixLocation) -> list[Path]:
    """The archive itself, or the existing files that a pipe names."""
    return audio_files(_KALDI_DRESSING.sub("", location.path) if is_pipe(location.path) else location.path)


class PipeError(Exception):
    """The cause and the fix, still without the place."""


def run_pipe(pipe: str) -> bytes:
    command = ["bash", "-o", "pipefail", "-c", pipe.removesuffix("|")]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode != 0:
        stderr = result.stderr.decode(errors="replace").strip().splitlines()[-_STDERR_LINES:]
        summary = f"the command failed with status {result.returncode}. Correct it in the list."
        raise PipeError("\n  ".join([summary, *stderr]))
    return result.stdout


def _file_name_in(word: str) -> str | None:
    # A bare word such as `wav` is an argument, even if a file has that name.
    if "." not in word and "/" not in word:
        return None
    name = shlex.split(word)[0] if _QUOTING.search(word) else word
    return None if name.startswith(("-", "/dev/", "/proc/")) else name
