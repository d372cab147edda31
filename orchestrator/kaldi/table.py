"""Writing Kaldi's text tables, which have a key and a value on each line."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from orchestrator.base.files import atomic_writer


def write_table(path: Path, rows: Iterable[tuple[str, object]]) -> Path:
    """Rows must come sorted by key. Python's order of strings is the C order of their UTF-8."""
    with atomic_writer(path) as stream:
        stream.writelines(
            f"{key} {value}".rstrip(" ").encode(errors="surrogateescape") + b"\n" for key, value in rows
        )
    return path


def write_speaker_tables(directory: Path, utt2spk: Iterable[tuple[str, str]]) -> list[Path]:
    rows = list(utt2spk)
    spoken_by = defaultdict(list)
    for utterance, speaker in rows:
        spoken_by[speaker].append(utterance)
    spk2utt = ((speaker, " ".join(spoken_by[speaker])) for speaker in sorted(spoken_by))
    return [write_table(directory / "utt2spk", rows), write_table(directory / "spk2utt", spk2utt)]
