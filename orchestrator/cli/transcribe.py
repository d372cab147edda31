"""`korch transcribe MODEL AUDIO...`"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import compress, repeat
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import Progress

from orchestrator.base.console import warn
from orchestrator.base.files import write_text
from orchestrator.cli.flags import add_model_flags, is_list, model_flags
from orchestrator.errors import KorchError
from orchestrator.slots.cpus import usable_cores

if TYPE_CHECKING:
    from orchestrator.inference import Transcript

_SUFFIXES = {"text": ".txt", "ctm": ".ctm", "srt": ".srt", "vtt": ".vtt", "json": ".json"}


def main(arguments: list[str]) -> int:
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    _check_flags(parser, given)
    # Imported late, so that --help needs no torch.
    from orchestrator.corpus.data_dir import read_data_dir
    from orchestrator.inference import Transcriber, format_transcript
    from orchestrator.inference.folders import file_of_id, find_recordings, is_data_dir, output_names
    from orchestrator.inference.writers import ctm_lines

    data, suffix = next(filter(is_data_dir, given.audio), None), _SUFFIXES[given.format]
    _check_input(parser, given, data)
    if data:
        needs_names = given.output_dir or given.format in ("srt", "vtt")
        utterances = read_data_dir(data, needs_text=False) if needs_names else []
        names = [file_of_id(each.id, suffix) for each in utterances]
    else:
        recordings = find_recordings(given.audio)
        names = output_names(recordings, suffix)
    targets = _targets(given, names)
    due = [not (given.skip_existing and os.path.lexists(target)) for target in targets] or repeat(True)

    def written(transcript: "Transcript") -> str:
        if not transcript.words and given.format in ("srt", "vtt"):
            warn(f"no words were heard in {transcript.id}, so it has no subtitles")
        if given.ctm:
            return "".join(ctm_lines(transcript.id, transcript.timed_words, confidences=False))
        return format_transcript(transcript, given.format)

    own = {
        name: value
        for name in ("words", "boost", "cores", "use_gpu")
        if (value := getattr(given, name)) is not None
    }
    transcriber = Transcriber(given.model, **model_flags(given), **own)
    with _progress_bar() as (bar, progress):
        wanted = {"times": given.format != "text", "nbest": given.nbest or 0, "progress": progress}
        if data:
            found = transcriber.data_dir(
                data, online_ivector_dir=given.online_ivector_dir, _utterances=utterances, **wanted
            )
            texts = (written(each) for each in compress(found, due))
        else:
            paths = [each.path for each in compress(recordings, due)]
            texts = (
                written(each) for each in transcriber.files(paths, same_speaker=given.same_speaker, **wanted)
            )
        with closing(texts):
            if given.output_dir:
                for target, text in zip(compress(targets, due), texts, strict=True):
                    write_text(target, text)
            else:
                _print(_as_array(texts) if given.format == "json" else texts, bar)
    return 0


def _targets(given: argparse.Namespace, names: list[Path]) -> list[Path]:
    if not given.output_dir:
        if given.format in ("srt", "vtt") and len(names) > 1:
            raise KorchError(
                f"each of the {len(names):,} recordings needs its own subtitles. Add --output-dir DIR."
            )
        return []
    targets = [given.output_dir / name for name in names]
    if not (given.overwrite or given.skip_existing) and (
        taken := next(filter(os.path.lexists, targets), None)
    ):
        raise KorchError(
            f"{taken} already exists. Add --skip-existing or --overwrite, or give another folder."
        )
    given.output_dir.mkdir(parents=True, exist_ok=True)
    return targets


def _as_array(lines: Iterable[str]) -> Iterator[str]:
    """With the commas in front, so that each recording is printed as soon as it is done."""
    for number, line in enumerate(lines):
        yield ("," if number else "[") + line
    yield "]\n"


def _print(texts: Iterable[str], bar: Progress) -> None:
    shares_screen = sys.stdout.isatty() and not bar.disable
    for text in texts:
        if shares_screen:
            bar.stop()
        # As bytes, since a file's name need not be UTF-8.
        sys.stdout.buffer.write(text.encode(errors="surrogateescape"))
        sys.stdout.flush()
        if shares_screen:
            bar.start()


@contextmanager
def _progress_bar() -> Iterator[tuple[Progress, Callable[[float, float], None] | None]]:
    # With no thread of its own, since the workers are forked.
    bar = Progress(
        console=Console(stderr=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    if bar.disable:
        yield bar, None
        return
    with bar:
        task = bar.add_task("transcribing", total=None)
        yield bar, lambda done, total: bar.update(task, completed=done, total=total, refresh=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "korch transcribe",
        description="Print a line `ID WORD WORD ...` for each recording, or write subtitles.",
    )
    add = parser.add_argument
    add("model", type=Path, help="a finished experiment, or a directory from korch export")
    add(
        "audio",
        type=Path,
        nargs="+",
        help="audio files of any length, folders of them, or one Kaldi data directory",
    )
    add("--format", choices=_SUFFIXES, help="text by default; ctm and json have word times and confidences")
    add("--ctm", action="store_true", help="as --format ctm, without the confidences")
    add("--nbest", type=int, metavar="N", help="give up to N readings, as text or json")
    add("-o", "--output-dir", type=Path, metavar="DIR", help="write a file for each recording there")
    existing = parser.add_mutually_exclusive_group().add_argument
    existing("--overwrite", action="store_true", help="replace files that are in the output folder")
    existing("--skip-existing", action="store_true", help="leave those, and do only the other recordings")
    add("--words", type=Path, metavar="FILE", help="words or phrases to add or favour, one on each line")
    add("--boost", type=float, metavar="X", help="how many times as likely those become (default: 10)")
    add("--cores", type=_cores, default="all", metavar="N", help="the most cores to use (default: all)")
    add(
        "--use-gpu",
        choices=("yes", "no", "wait", "optional"),
        default="optional",
        help="by default, a GPU runs the network if one is free",
    )
    add(
        "--same-speaker",
        action="store_true",
        help="the files are of one voice and microphone, and share a mean",
    )
    add("--online-ivector-dir", type=Path, metavar="DIR", help="the data directory's i-vectors")
    add_model_flags(parser)
    return parser


def _cores(text: str) -> int:
    if text != "all" and not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("it should be 1 or more, or all.")
    return usable_cores() if text == "all" else int(text)


def _check_flags(parser: argparse.ArgumentParser, given: argparse.Namespace) -> None:
    if given.ctm and given.format:
        parser.error("--ctm is a format of its own. Give either it or --format.")
    given.format = "ctm" if given.ctm else given.format or "text"
    if given.nbest is not None and given.nbest < 1:
        parser.error("--nbest should be 1 or more.")
    if given.nbest and given.format not in ("text", "json"):
        parser.error(f"{given.format} has no place for --nbest. Give --format text or json.")
    if (folder := given.output_dir) and folder.suffix == _SUFFIXES[given.format] and not folder.is_dir():
        parser.error(f"--output-dir takes a folder. For one file, end the command with > {folder}")
    if given.boost is not None and not given.words:
        parser.error("--boost is for the words of a list. Add --words FILE.")
    if lists := list(filter(is_list, given.audio)):
        parser.error(f"{lists[0]} is a list. Give its audio files, or add it to the experiment's test=.")


def _check_input(parser: argparse.ArgumentParser, given: argparse.Namespace, data: Path | None) -> None:
    if data and len(given.audio) > 1:
        parser.error(f"{data} is a data directory. Give it alone.")
    if data and given.same_speaker:
        parser.error("a data directory has its speakers in utt2spk. Leave --same-speaker out.")
    if given.online_ivector_dir and not data:
        parser.error("--online-ivector-dir goes with a data directory, not with audio files.")
