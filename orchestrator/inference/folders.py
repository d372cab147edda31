"""The recordings in a folder, and the file that each one's transcript goes to."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.sources import AUDIO_SUFFIXES
from orchestrator.errors import InputError


class Found(NamedTuple):
    path: Path
    name: Path
    """Its path within the folder that was given, or its bare name if it was given itself."""


def is_data_dir(path: Path) -> bool:
    return (path / "wav.scp").exists() or (path / "feats.scp").exists()


def find_recordings(paths: Iterable[Path]) -> list[Found]:
    """A folder stands for the audio files in it and below it, but for hidden ones."""
    found = []
    for path in paths:
        if not path.is_dir():
            found.append(Found(path, Path(path.name)))
            continue
        inside = (each.relative_to(path) for each in path.rglob("*") if not each.is_dir())
        audio = (name for name in inside if name.suffix.lower() in AUDIO_SUFFIXES)
        names = sorted(name for name in audio if not any(part.startswith(".") for part in name.parts))
        if not names:
            problem = f"it has no wav.scp, and no file that ends in one of {' '.join(AUDIO_SUFFIXES)}"
            raise InputError(path, None, f"{problem}. Name the recordings themselves.")
        found += [Found(path / name, name) for name in names]
    return found


def file_of_id(key: str, suffix: str) -> Path:
    """An utterance's id may hold anything but a space."""
    return Path(key.replace("%", "%25").replace("/", "%2F") + suffix)


def output_names(recordings: Sequence[Found], suffix: str) -> list[Path]:
    """As players look for subtitles. Where two would share a name, each keeps its folders and suffix."""
    names = [each.name.with_suffix(suffix) for each in recordings]
    sources = [os.path.abspath(each.path) for each in recordings]
    while True:
        sharing = defaultdict(set)
        for name, source in zip(names, sources, strict=True):
            sharing[name].add(source)
        if all(len(each) == 1 for each in sharing.values()):
            return names
        top = os.path.commonpath(sources)
        names = [
            Path(os.path.relpath(source, top) + suffix) if len(sharing[name]) > 1 else name
            for name, source in zip(names, sources, strict=True)
        ]
