"""`korch align MODEL DATA [TEXT]`"""

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.base.console import say, warn
from orchestrator.base.files import require_unused, write_text
from orchestrator.base.wording import counted, format_duration
from orchestrator.cli.flags import add_model_flags, model_flags
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

if TYPE_CHECKING:
    from orchestrator.inference import Alignment

_COLUMNS = "id", "misfit", "start", "end", "words"
_WORDS_SHOWN = 20


def main(arguments: list[str]) -> int:
    given = _parse(arguments)
    for directory in filter(None, (given.textgrids, given.segments)):
        require_unused(directory)
    if given.misfits and given.misfits.exists() and not _is_list_of_misfits(given.misfits):
        raise InputError(given.misfits, None, "it exists, and is no list of misfits. Give another name.")
    # Imported late, so that --help needs no torch.
    from orchestrator.corpus.sources import AUDIO_SUFFIXES
    from orchestrator.inference import Aligner, format_textgrid
    from orchestrator.inference.alignment.aligner import CLIP_SECONDS
    from orchestrator.inference.alignment.inputs import read_text
    from orchestrator.inference.alignment.result import CLEAR_MISFIT
    from orchestrator.inference.alignment.segments import segments_of, write_cut
    from orchestrator.inference.folders import file_of_id
    from orchestrator.inference.writers import ctm_lines

    if given.text and given.text.suffix.lower() in AUDIO_SUFFIXES:
        fix = "Give a recording and then its transcript, or one folder of recordings with their texts."
        raise InputError(given.text, None, f"it is audio. {fix}")
    flags = {name: value for name, value in model_flags(given).items() if name != "graph"}
    aligner = Aligner(given.model, lexicon=given.lexicon, **flags)
    alignments = [aligner.file(given.data, read_text(given.text))] if given.text else aligner.data(given.data)
    segments: list[Utterance] = []
    rows, seconds = [], 0.0
    for each in alignments:
        sys.stdout.buffer.write("".join(ctm_lines(each.id, each.words)).encode(errors="surrogateescape"))
        sys.stdout.flush()
        if given.textgrids:
            write_text(given.textgrids / file_of_id(each.id, ".TextGrid"), format_textgrid(each))
        if given.segments:
            segments += segments_of(each)
        clear = sum(misfit.score >= CLEAR_MISFIT for misfit in each.misfits)
        rows += _rows(each, max(clear, 1) if each.seconds > CLIP_SECONDS else 1)
        seconds += each.seconds
    rows.sort(key=lambda row: -row[0])
    if given.misfits:
        write_text(given.misfits, "\t".join(_COLUMNS) + "\n" + "".join(line for _, line in rows))
    if count := sum(score >= CLEAR_MISFIT for score, _ in rows):
        advice = f"See {given.misfits}." if given.misfits else "--misfits FILE lists them."
        warn(f"the text does not fit the audio in {counted(count, 'place')}. {advice}")
    if given.segments:
        write_cut(given.segments, segments)
        kept = sum(each.segment[1] - each.segment[0] for each in segments if each.segment)
        share = f"{format_duration(kept)} of {format_duration(seconds)}"
        say(f"{given.segments} has {counted(len(segments), 'segment')}, with {share} of audio")
    return 0


def _rows(alignment: "Alignment", most: int) -> list[tuple[float, str]]:
    rows = []
    for score, start, end, places in alignment.misfits[:most]:
        words = [alignment.words[place].text for place in places]
        if len(words) > _WORDS_SHOWN:
            words[_WORDS_SHOWN // 2 : -_WORDS_SHOWN // 2] = ["..."]
        rows.append((score, f"{alignment.id}\t{score:.1f}\t{start:.2f}\t{end:.2f}\t{' '.join(words)}\n"))
    return rows


def _is_list_of_misfits(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        header = "\t".join(_COLUMNS).encode()
        return stream.read(len(header)) in (header, b"")


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "korch align",
        description="Print a line `ID 1 START DURATION WORD CONFIDENCE` for each word of known transcripts.",
    )
    parser.add_argument("model", type=Path, help="a finished experiment, or a directory from korch export")
    parser.add_argument(
        "data",
        type=Path,
        help="a data directory or a list; or a recording or a folder of them, each with a .txt beside it",
    )
    parser.add_argument("text", type=Path, nargs="?", help="the transcript of one recording, as plain text")
    parser.add_argument("--textgrids", type=Path, metavar="DIR", help="write a TextGrid for each utterance")
    parser.add_argument(
        "--segments", type=Path, metavar="DIR", help="write what fits as a data directory of short utterances"
    )
    parser.add_argument(
        "--misfits", type=Path, metavar="FILE", help="list where the text does not fit the audio, worst first"
    )
    parser.add_argument("--lexicon", type=Path, metavar="FILE", help="pronunciations to add to the model's")
    add_model_flags(parser)
    given = parser.parse_intermixed_args(arguments)
    if given.graph:
        parser.error("--graph is for Kaldi's chain models, which korch cannot align with.")
    return given
