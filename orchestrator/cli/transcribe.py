"""`korch transcribe MODEL AUDIO...`"""

import argparse
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from orchestrator.cli.flags import add_model_flags, is_list, model_flags


def main(arguments: list[str]) -> int:
    given = _parse(arguments)
    # Imported late, so that --help needs no torch.
    from orchestrator.inference import Transcriber, Transcript

    transcriber = Transcriber(given.model, **model_flags(given))
    transcripts: Iterable[Transcript]
    if given.audio[0].is_dir():
        transcripts = transcriber.data_dir(
            given.audio[0], times=given.ctm, online_ivector_dir=given.online_ivector_dir
        )
    else:
        transcripts = transcriber.files(given.audio, times=given.ctm, same_speaker=given.same_speaker)
    for each in transcripts:
        if each.times is None:
            lines = [f"{each.id} {each.text}" if each.words else each.id]
        else:
            timed = zip(each.words, each.times, strict=True)
            lines = [f"{each.id} 1 {start:.2f} {end - start:.2f} {word}" for word, (start, end) in timed]
        # As bytes, since a file's name need not be UTF-8.
        sys.stdout.buffer.writelines(os.fsencode(f"{line}\n") for line in lines)
        sys.stdout.flush()
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "korch transcribe", description="Print a line `ID WORD WORD ...` for each recording."
    )
    parser.add_argument("model", type=Path, help="a finished experiment, or a directory from korch export")
    parser.add_argument(
        "audio", type=Path, nargs="+", help="audio files of any rate and length, or one Kaldi data directory"
    )
    parser.add_argument("--ctm", action="store_true", help="print `ID 1 START DURATION WORD` for each word")
    parser.add_argument(
        "--same-speaker",
        action="store_true",
        help="the files are of one voice and microphone, and share a mean",
    )
    parser.add_argument(
        "--online-ivector-dir", type=Path, metavar="DIR", help="the data directory's i-vectors"
    )
    add_model_flags(parser)
    given = parser.parse_intermixed_args(arguments)
    if lists := list(filter(is_list, given.audio)):
        parser.error(f"{lists[0]} is a list. Give its audio files, or add it to the experiment's test=.")
    if directories := [path for path in given.audio if path.is_dir()]:
        if len(given.audio) > 1:
            parser.error(f"{directories[0]} is a directory. Give audio files, or one data directory alone.")
        if given.same_speaker:
            parser.error("a data directory has its speakers in utt2spk. Leave --same-speaker out.")
    elif given.online_ivector_dir:
        parser.error("--online-ivector-dir goes with a data directory, not with audio files.")
    return given
