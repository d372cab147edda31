"""The forms that a set of utterances comes in. Which one it is shows in the content, not in the name."""

import os
from collections.abc import Iterable
from pathlib import Path

from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.formats import librispeech
from orchestrator.corpus.formats.delimited import read_delimited
from orchestrator.corpus.formats.manifests import read_manifest
from orchestrator.corpus.formats.naming import Listing
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import Problems, collecting
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

_KALDI_FILES = ("text", "wav.scp", "feats.scp", "segments", "utt2spk")
_FOLDERS_LISTS = ("metadata.csv", "metadata.jsonl", "data.list")


def read_set(paths: Iterable[Path], problems: Problems | None = None) -> list[Utterance]:
    """The utterances of all `paths`, sorted by id. Given `problems`, those that are free of errors."""
    listing = Listing()
    with collecting(problems) as problems:
        for path in paths:
            with problems.noting():
                _read(path, listing, problems)
        return listing.with_unique_ids(problems)


def parts_of(given: Path) -> list[Path]:
    """`a.csv,b.csv` names two lists, unless a file has that very name."""
    names = [name.strip() for name in str(given).split(",")]
    return (
        [given] if given.exists() else [Path(os.path.expanduser(name)) for name in names if name] or [given]
    )


def set_name(path: Path) -> str:
    if path.is_file():
        return Path(path.name.removesuffix(".gz")).stem
    return path.resolve().name if path.name in ("", "..") else path.name


def _read(path: Path, listing: Listing, problems: Problems) -> None:
    if not path.exists():
        raise InputError(path, None, "no such file or directory. Check the path.")
    if not path.is_dir():
        _read_list(path, listing, problems)
    elif any((path / name).exists() for name in _KALDI_FILES):
        listing.named += read_data_dir(path, problems)
    elif own := next((path / name for name in _FOLDERS_LISTS if (path / name).exists()), None):
        _read_list(own, listing, problems)
    elif librispeech.is_tree(path):
        listing.named += librispeech.read_tree(path, problems)
    elif lists := sorted(
        each for each in path.iterdir() if each.suffix in (".csv", ".tsv", ".json", ".jsonl")
    ):
        raise InputError(path, None, f"this is a folder of lists. Name one of them, such as {lists[-1]}.")
    else:
        problem = "it has no file named text. Give a Kaldi data directory, with text and wav.scp, or a list."
        raise InputError(path, None, problem)


def _read_list(path: Path, listing: Listing, problems: Problems) -> None:
    if path.name in _KALDI_FILES:
        raise InputError(path, None, f"this is part of a Kaldi data directory. Give {path.parent} instead.")
    if not path.is_file():
        raise InputError(
            path, None, "this is a stream, and a list is read more than once. Save it to a file."
        )
    before = len(listing), len(problems.errors)
    if first := next(read_lines(path, Problems()), (0, ""))[1]:
        (read_manifest if first.startswith(("{", "[")) else read_delimited)(path, listing, problems)
    if (len(listing), len(problems.errors)) == before:
        raise InputError(path, None, "it lists no utterance. Write one on each line.")
