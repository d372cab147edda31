"""Utterances to align: any set that training reads, or recordings with their transcripts beside them."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.corpus.data_dir import split_words
from orchestrator.corpus.formats import parts_of, read_set
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.problems import collecting
from orchestrator.corpus.sources import AUDIO_SUFFIXES, in_archive, is_pipe, listable
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError
from orchestrator.inference.folders import find_recordings, is_data_dir

_TEXT_SUFFIXES = ".txt", ".lab"


def read_transcribed(path: Path) -> list[Utterance]:
    if path.suffix.lower() in AUDIO_SUFFIXES and not path.is_dir():
        return [_with_own_text(path)]
    recordings = []
    if path.is_dir() and not is_data_dir(path):
        # If it has none, the readers of sets say what else it lacks.
        with suppress(InputError):
            recordings = find_recordings([path])
    if not any(_text_beside(each.path) for each in recordings):
        return read_set(parts_of(path))
    utterances: dict[str, Utterance] = {}
    with collecting(None) as problems:
        for audio, name in recordings:
            with problems.noting():
                key = _as_id("-".join(name.with_suffix("").parts))
                if key in utterances:
                    problem = f"it would have the id of {utterances[key].audio}. Rename or remove one."
                    raise InputError(audio, None, problem)
                speaker = _as_id(name.parts[0]) if len(name.parts) > 1 else key
                utterances[key] = replace(_with_own_text(audio), id=key, speaker=speaker)
    return [utterances[key] for key in sorted(utterances)]


def transcribed_file(audio: Path, text: str) -> Utterance:
    if not audio.is_file():
        raise InputError(audio, None, "no such file. Give one recording, and the file of its transcript.")
    try:
        return Utterance(key := _as_id(audio.stem), key, split_words(text), listable(str(audio.absolute())))
    except ValueError as error:
        raise InputError(audio, None, str(error)) from None


def read_text(path: Path) -> str:
    if not (text := " ".join(line for _, line in read_lines(path))):
        raise InputError(path, None, "it is empty. Write what is said in the recording.")
    return text


def has_own_audio(utterance: Utterance) -> bool:
    """Beside ready-made features, `wav.scp` may name files and programs that are not here."""
    audio = utterance.audio
    return bool(audio and not is_pipe(audio) and os.path.isfile(in_archive(audio)[0]))


def _with_own_text(audio: Path) -> Utterance:
    if (text := _text_beside(audio)) or not audio.exists():
        return transcribed_file(audio, read_text(text) if text else "")
    raise InputError(audio, None, f"it has no transcript. Write that in {audio.with_suffix('.txt')}.")


def _text_beside(audio: Path) -> Path | None:
    return next(filter(Path.is_file, map(audio.with_suffix, _TEXT_SUFFIXES)), None)


def _as_id(name: str) -> str:
    """In UTF-8, which a file's name need not be."""
    return re.sub(r"\s", "_", os.fsencode(name).decode(errors="backslashreplace"))
