"""Kaldi data directories. Read at every start of the workflow, so only the standard library is imported."""

import math
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.sources import FileFinder, audio_files, is_pipe
from orchestrator.corpus.table import line_of, read_table, require_same_ids
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.table import write_speaker_tables, write_table

_WHOLE_RECORDING = (0.0, -1.0)


class _Clip(NamedTuple):
    audio: str | None
    segment: tuple[float, float] | None = None


_NO_AUDIO = _Clip(None)


def read_data_dir(path: Path, *, needs_text: bool = True) -> list[Utterance]:
    """The utterances, sorted by id, with absolute paths."""
    _check_layout(path, needs_text)
    # The paths of a Kaldi recipe start from the folder that holds `data/`.
    finder = FileFinder([path, path.absolute().parent.parent])
    ids = next(path / name for name in ("text", "feats.scp", "segments", "wav.scp") if (path / name).exists())
    has_text = ids.name == "text"
    transcripts = read_table(ids, lambda line: tuple(map(sys.intern, line.split())) if has_text else ())
    if not transcripts:
        form = " `ID WORD WORD ...`" if has_text else ""
        raise InputError(ids, None, f"it is empty. Write a line{form} per utterance.")
    speakers = _read_speakers(ids, transcripts)
    features = _read_features(ids, transcripts, finder)
    clips = _read_clips(ids, transcripts, finder, needed=not features)
    return [
        Utterance(
            key, speakers.get(key, key), transcripts[key], *clips.get(key, _NO_AUDIO), features.get(key)
        )
        for key in sorted(transcripts)
    ]


def write_data_dir(path: Path, utterances: Iterable[Utterance]) -> list[Path]:
    """Write a directory that Kaldi and `read_data_dir` read, and return its files."""
    ordered = sorted(utterances, key=lambda utterance: utterance.id)
    features = [(each.id, each.features) for each in ordered if each.features]
    if features and len(features) != len(ordered):
        raise KorchError(
            f"{path}: only {len(features):,} of {len(ordered):,} utterances have ready-made features. "
            "Give features for all of them or for none."
        )
    written = [
        write_table(path / "text", ((each.id, " ".join(each.words)) for each in ordered)),
        *write_speaker_tables(path, ((each.id, each.speaker) for each in ordered)),
        *_write_clips(path, ordered),
    ]
    if features:
        written.append(write_table(path / "feats.scp", features))
    for name in ("wav.scp", "segments", "feats.scp"):
        if path / name not in written:
            (path / name).unlink(missing_ok=True)
    return written


def source_files(utterance: Utterance) -> list[Path]:
    """The files whose content the utterance's features depend on."""
    if utterance.features:
        return [Path(MatrixLocation.parse(utterance.features).path)]
    return audio_files(utterance.audio) if utterance.audio else []


def _check_layout(path: Path, needs_text: bool) -> None:
    if not path.is_dir():
        problem = "this is not a directory" if path.exists() else "no such directory"
    elif needs_text and not (path / "text").exists():
        problem = "it has no file named text"
    elif not (path / "wav.scp").exists() and not (path / "feats.scp").exists():
        problem = "it has neither wav.scp nor feats.scp"
    else:
        return
    raise InputError(path, None, f"{problem}. Give a Kaldi data directory, with text and wav.scp.")


def _read_speakers(ids: Path, transcripts: dict[str, tuple[str, ...]]) -> dict[str, str]:
    path = ids.parent
    if (listing := path / "utt2spk").exists():
        speakers = read_table(listing, parse_speaker)
    elif (listing := path / "spk2utt").exists():
        speakers = {}
        for speaker, keys in read_table(listing, str.split).items():
            for key in keys:
                if speakers.setdefault(key, speaker) != speaker:
                    problem = f"{key} also belongs to {speakers[key]}. Give it one speaker."
                    raise InputError(listing, line_of(listing, speaker), problem)
    else:
        return {}
    require_same_ids(ids, transcripts, listing, speakers)
    return speakers


def parse_speaker(line: str) -> str:
    if len(line.split()) != 1:
        raise ValueError(f"expected one speaker after the id, not `{line}`. Write `ID SPEAKER`.")
    return sys.intern(line)


def read_matrix_list(path: Path, finder: FileFinder) -> dict[str, str]:
    """An `.scp` file of matrices, with absolute paths."""

    def parse(line: str) -> str:
        location = MatrixLocation.parse(line)
        return str(location._replace(path=finder.require(location.path)))

    return read_table(path, parse)


def _read_features(ids: Path, transcripts: dict[str, tuple[str, ...]], finder: FileFinder) -> dict[str, str]:
    path = ids.parent
    if not (path / "feats.scp").exists():
        return {}
    features = read_matrix_list(path / "feats.scp", finder)
    require_same_ids(ids, transcripts, path / "feats.scp", features)
    return features


def _read_clips(
    ids: Path, transcripts: dict[str, tuple[str, ...]], finder: FileFinder, *, needed: bool
) -> dict[str, _Clip]:
    """Audio is not `needed` beside ready-made features, which often travel without it."""
    path = ids.parent

    def parse_audio(line: str) -> str:
        if is_pipe(line):
            return finder.anchor_pipe(line)
        return finder.require(line) if needed else finder.find(line) or line

    def parse_segment(line: str) -> _Clip:
        recording, segment = _parse_segment(line)
        if needed and recording not in recordings:
            raise ValueError(f"its recording {recording} is not in {path / 'wav.scp'}. Add it there.")
        return _Clip(recordings.get(recording), None if segment == _WHOLE_RECORDING else segment)

    if not (listing := path / "wav.scp").exists():
        return {}
    recordings = read_table(listing, parse_audio)
    if (path / "segments").exists():
        listing = path / "segments"
        clips = read_table(listing, parse_segment)
    else:
        clips = {key: _Clip(audio) for key, audio in recordings.items()}
    if needed:
        require_same_ids(ids, transcripts, listing, clips)
    return clips


def _parse_segment(line: str) -> tuple[str, tuple[float, float]]:
    fields = line.split()
    if len(fields) == 4:
        raise ValueError(
            "a channel cannot be given here. Give each channel its own line in wav.scp, "
            "such as `sox FILE -t wav - remix 1 |`."
        )
    try:
        recording, start, end = fields[0], *map(float, fields[1:])
    except (ValueError, IndexError):
        raise ValueError(f"expected `RECORDING START END`, in seconds such as 1.5, not `{line}`.") from None
    if not (0 <= start < math.inf and (start < end < math.inf or end == -1)):
        raise ValueError(
            f"the segment runs from {fields[1]} to {fields[2]}. Give 0 <= START < END, or -1 as END."
        )
    return recording, (start, end)


def _write_clips(path: Path, ordered: list[Utterance]) -> list[Path]:
    clips = [(each.id, each.audio, each.segment) for each in ordered if each.audio]
    if not clips:
        return []
    if not any(segment for _, _, segment in clips):
        return [write_table(path / "wav.scp", ((key, audio) for key, audio, _ in clips))]
    # A recording takes the id of its first utterance.
    recordings: dict[str, str] = {}
    segments = []
    for key, audio, segment in clips:
        start, end = segment or _WHOLE_RECORDING
        segments.append((key, f"{recordings.setdefault(audio, key)} {start} {end}"))
    return [
        write_table(path / "wav.scp", ((key, audio) for audio, key in recordings.items())),
        write_table(path / "segments", segments),
    ]
