"""`korch score REF HYP [HYP2]`"""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import get_args

from orchestrator.cli.flags import is_list
from orchestrator.corpus.text import Case, Punctuation
from orchestrator.corpus.transcripts import Format, read_scored, read_speakers
from orchestrator.errors import InputError
from orchestrator.scoring.bootstrap import Comparison, compare
from orchestrator.scoring.scorecard import FORMAT_VERSION, Scorecard


def main(arguments: list[str]) -> int:
    given = _parse(arguments)
    paths: list[Path] = [given.hyp, *filter(None, [given.hyp2])]
    try:
        cards = _score(given, paths)
    except InputError as error:
        if not is_list(given.ref):
            raise
        problem = "if this is a corpus's list, give the experiment's copy of its words, EXP/data/SET/text"
        raise InputError(
            given.ref, None, f"{problem}. Read as `ID WORD WORD ...`, it gave: {error}"
        ) from None
    comparison = None
    if given.hyp2 and cards[0].words.words:
        comparison = compare(*(list(card.utterances.values()) for card in cards))
    if given.json:
        fields = cards[0].fields()
        if given.hyp2:
            verdict = comparison and {**asdict(comparison), "is_significant": comparison.is_significant}
            fields = {"first": fields, "second": cards[1].fields(), "comparison": verdict}
        print(json.dumps({"format_version": FORMAT_VERSION, **fields}))
    elif given.hyp2:
        for path, card in zip(paths, cards, strict=True):
            print(f"{path}\n{card.text()}")
        print(_verdict(comparison, paths, cards[0].measure))
    else:
        print(cards[0].text(), end="")
    return 0


def _score(given: argparse.Namespace, paths: list[Path]) -> list[Scorecard]:
    # A corpus's list must not pass for lines with no ids.
    form: Format | None = given.format or ("text" if is_list(given.ref) else None)
    references, *systems = read_scored([given.ref, *paths], form, given.text_case, given.punctuation)
    speakers = read_speakers(given.utt2spk, references) if given.utt2spk else {}
    return [Scorecard(references, hypotheses, speakers, given.worst) for hypotheses in systems]


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "korch score", description="Score hypotheses. Each file has an utterance on every line."
    )
    parser.add_argument("ref", type=Path, help="the references")
    parser.add_argument("hyp", type=Path, help="the hypotheses")
    parser.add_argument("hyp2", type=Path, nargs="?", help="another system's, to test against the first")
    parser.add_argument(
        "--format",
        choices=get_args(Format),
        help="Kaldi's `ID WORD ...`, sclite's `WORD ... (ID)`, or no ids; by default, the content tells",
    )
    parser.add_argument("--utt2spk", type=Path, metavar="FILE", help="also give each speaker's WER")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="align the N worst utterances")
    for flag, choices in (("--text-case", Case), ("--punctuation", Punctuation)):
        parser.add_argument(flag, choices=get_args(choices), default="keep", help="as the option of a run")
    parser.add_argument("--json", action="store_true", help="print for programs")
    given = parser.parse_intermixed_args(arguments)
    if given.worst < 0:
        parser.error("--worst takes a number of utterances, 0 or more")
    return given


def _verdict(comparison: Comparison | None, paths: list[Path], measure: str) -> str:
    if not comparison:
        return "With no reference words, the two are not compared."
    low, high = comparison.interval
    winner = f"{paths[high < 0]} is better." if comparison.is_significant else "The gap may be chance."
    return (
        f"95% interval of the second {measure} less the first: {low:+.2f} to {high:+.2f}\n"
        f"The second has fewer errors in {comparison.second_is_better:.1%} of the draws. {winner}"
    )
