"""Kaldi data directories. Read at every start of the workflow, so only the standard library is imported."""

import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.corpus.problems import Problems, collecting
from orchestrator.corpus.sources import FileFinder, audio_files, feature_files, is_pipe
from orchestrator.corpus.table import Table, read_table, require_same_ids
from orchestrator.corpus.text import compose
from orchestrator.corpus.utterance import Utterance, spelt_alike
from orchestrator.errors import InputError, KorchError
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.table import write_speaker_tables, write_table

_WHOLE_RECORDING = (0.0, -1.0)
_SIDES = {"A": 0, "B": 1, "1": 0, "2": 1}


class _Clip(NamedTuple):
    audio: str | None
    segment: tuple[float, float] | None = None
    channel: int | None = None


_NO_AUDIO = _Clip(None)


def read_data_dir(
    path: Path, problems: Problems | None = None, *, needs_text: bool = True
) -> list[Utterance]:
    """The utterances, sorted by id, with absolute paths."""
    _check_layout(path, needs_text)
    ids = next(path / name for name in ("text", "feats.scp", "segments", "wav.scp") if (path / name).exists())
    has_text = ids.name == "text"
    with collecting(problems) as problems:
        texts = read_table(ids, lambda line: split_words(line) if has_text else (), problems)
        if not texts:
            form = " `ID WORD WORD ...`" if has_text else ""
            raise InputError(ids, None, f"it is empty. Write a line{form} per utterance.")
        speakers = _read_speakers(texts, problems)
        ready_made = (path / "feats.scp").exists()
        features: dict[str, str] = {}
        if ready_made:
            features = listed = read_matrix_list(path / "feats.scp", finder_for(path), problems)
            require_same_ids(texts, listed, problems)
        clips = _read_clips(texts, problems, needed=not ready_made)
    whole = features if ready_made else clips
    utterances = []
    for (key, words), line in zip(texts.items(), texts.lines, strict=True):
        if key in whole:
            audio, segment, channel = clips.get(key, _NO_AUDIO)
            speaker = speakers.get(key, key)
            utterances.append(
                Utterance(key, speaker, words, audio, segment, features.get(key), channel, ids, line)
            )
    return sorted(spelt_alike(utterances), key=attrgetter("id"))


def finder_for(path: Path) -> FileFinder:
    # The paths of a Kaldi recipe start from the folder that holds `data/`.
    holder = path.absolute().parent
    return FileFinder([Path(), path, holder.parent], [path], holder.parent if holder == Path.cwd() else None)


def split_words(text: str) -> tuple[str, ...]:
    """A word is stored once, however often it is said."""
    return tuple(map(sys.intern, text.split()))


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
        return feature_files(MatrixLocation.parse(utterance.features))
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
    wanted = "with text and wav.scp" if needs_text else f"or audio files, such as {path}/*.wav"
    raise InputError(path, None, f"{problem}. Give a Kaldi data directory, {wanted}.")


def _read_speakers(texts: Table[Any], problems: Problems) -> dict[str, str]:
    path = texts.path.parent
    if (listing := path / "utt2spk").exists():
        speakers = read_table(listing, parse_speaker, problems)
    elif (listing := path / "spk2utt").exists():
        speakers, spoken = Table(listing), read_table(listing, str.split, problems)
        for (speaker, keys), line in zip(spoken.items(), spoken.lines, strict=True):
            for key in keys:
                if key not in speakers:
                    speakers.add(key, speaker, line)
                elif speakers[key] != speaker:
                    problem = f"{key} also belongs to {speakers[key]}. Give it one speaker."
                    problems.error("duplicate-id", listing, line, problem)
    else:
        return {}
    require_same_ids(texts, speakers, problems)
    return speakers


def parse_speaker(line: str) -> str:
    if len(line.split()) != 1:
        raise ValueError(f"expected one speaker after the id, not `{line}`. Write `ID SPEAKER`.")
    return sys.intern(line)


def read_matrix_list(path: Path, finder: FileFinder, problems: Problems | None = None) -> Table[str]:
    """An `.scp` file of matrices, with absolute paths."""

    def parse(line: str) -> str:
        location = MatrixLocation.parse(line)
        anchor = finder.anchor_pipe if is_pipe(location.path) else finder.require
        return str(location._replace(path=anchor(location.path)))

    return finder.from_one_base(lambda: read_table(path, parse, problems))


def _read_clips(texts: Table[Any], problems: Problems, *, needed: bool) -> dict[str, _Clip]:
    """Audio is not `needed` beside ready-made features, which often travel without it."""
    path = texts.path.parent
    finder = finder_for(path)

    def parse_audio(line: str) -> _Clip:
        if is_pipe(line):
            return _Clip(finder.anchor_pipe(line))
        return _Clip(finder.require_audio(line) if needed else finder.find(line) or line)

    @cache
    def spellings() -> dict[str, str]:
        return {compose(key): key for key in recordings}

    def parse_segment(line: str) -> _Clip:
        recording, segment, channel = _parse_segment(line)
        if not (clip := recordings.get(recording)):
            clip = recordings.get(spellings().get(compose(recording), recording), _NO_AUDIO)
        audio, _, side = clip
        if not audio and needed and not recordings.lists(recording):
            raise ValueError(f"its recording {recording} is not in {recordings.path}. Add it there.")
        return _Clip(
            audio, None if segment == _WHOLE_RECORDING else segment, side if channel is None else channel
        )

    if not (path / "wav.scp").exists():
        return {}
    read = partial(read_table, path / "wav.scp", parse_audio, problems)
    clips = recordings = finder.from_one_base(read) if needed else read()
    if needed and (path / "reco2file_and_channel").exists():
        _choose_sides(recordings, read_table(path / "reco2file_and_channel", str.split, problems))
    if (path / "segments").exists():
        clips = read_table(path / "segments", parse_segment, problems)
    if not needed:
        clips.spell_like(texts)
        return clips
    require_same_ids(texts, clips, problems)
    return {key: clip for key, clip in clips.items() if clip.audio} if recordings.faulty else clips


def _choose_sides(recordings: dict[str, _Clip], listed: Table[list[str]]) -> None:
    """A side chooses the channel, unless a pipe or a file of its own has done so already."""
    # Imported late, since it needs numpy.
    from orchestrator.corpus.audio import rate_and_channels

    listed.spell_like(recordings)
    by_audio: dict[str, dict[str, int]] = defaultdict(dict)
    for key, fields in listed.items():
        if (audio := recordings.get(key, _NO_AUDIO).audio) and fields and fields[-1].upper() in _SIDES:
            by_audio[audio][key] = _SIDES[fields[-1].upper()]
    for audio, sides in by_audio.items():
        if len(set(sides.values())) > 1 or (
            not is_pipe(audio) and (rate_and_channels(audio) or (0, 1))[1] > 1
        ):
            recordings.update({key: _Clip(audio, None, side) for key, side in sides.items()})


def _parse_segment(line: str) -> tuple[str, tuple[float, float], int | None]:
    fields = line.split()
    try:
        recording, first, last = fields[:3] if len(fields) == 4 else fields
        start, end = float(first), float(last)
    except ValueError:
        raise ValueError(f"expected `RECORDING START END`, in seconds such as 1.5, not `{line}`.") from None
    if not (0 <= start < math.inf and (start < end < math.inf or end == -1)):
        raise ValueError(f"the segment runs from {first} to {last}. Give 0 <= START < END, or -1 as END.")
    if len(fields) == 3:
        return recording, (start, end), None
    if not fields[3].isdecimal() or len(fields[3]) > 4:
        raise ValueError(f"`{fields[3]}` is not a channel. Write its number, counting from 0.")
    return recording, (start, end), int(fields[3])


def _write_clips(path: Path, ordered: list[Utterance]) -> list[Path]:
    clips = [each for each in ordered if each.audio]
    if not clips:
        return []
    if not any(each.segment or each.channel is not None for each in clips):
        return [write_table(path / "wav.scp", ((each.id, each.audio) for each in clips))]
    # A recording takes the id of its first utterance.
    recordings: dict[str | None, str] = {}
    segments = []
    for each in clips:
        start, end = each.segment or _WHOLE_RECORDING
        channel = "" if each.channel is None else each.channel
        segments.append((each.id, f"{recordings.setdefault(each.audio, each.id)} {start} {end} {channel}"))
    return [
        write_table(path / "wav.scp", ((key, audio) for audio, key in recordings.items())),
        write_table(path / "segments", segments),
    ]
