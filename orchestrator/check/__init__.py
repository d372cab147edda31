"""Checks of a corpus beyond its lists: its audio, its words, and how the two fit. They write nothing."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from orchestrator.base.heap import without_cycles
from orchestrator.check.dimensions import check_dimensions
from orchestrator.check.examples import Examples
from orchestrator.check.overlap import check_overlap
from orchestrator.check.pairing import check_mostly_empty, check_shared_audio
from orchestrator.check.places import place_of
from orchestrator.check.sound import check_longest, measure_seconds
from orchestrator.check.words import (
    check_case,
    check_gaps,
    check_language_model,
    check_spelling,
    check_transcripts,
)
from orchestrator.corpus.arpa import check_arpa
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.utterance import Utterance
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import speed_prefix
from orchestrator.options import Options
from orchestrator.recipe.resolve import Inputs, ResolvedOptions
from orchestrator.registry import OBJECTIVES
from orchestrator.units.guesses import Words


@dataclass(frozen=True)
class Summary:
    utterances: int
    speakers: int
    seconds: float
    """Of the utterances whose length is known."""
    words: int
    left_out: int
    """Of training. All of a dev or test set is decoded and scored."""


@without_cycles()
def check_inputs(
    options: ResolvedOptions,
    inputs: Inputs,
    words: Words | None,
    config: FeatureConfig,
    problems: Problems,
    opened: Collection[str],
    most_costly: int | None = None,
    held_out: bool = False,
) -> dict[str, Summary]:
    """Of the sets as they are listed. Only those that are `opened` have their audio read.

    `most_costly` limits the pipes and ready-made matrices that are read in a set. With `held_out`, a dev set
    that is held out gets the warnings of one that is given. The errors are the same.
    """
    listed, spelling, lexicon = inputs.listed, inputs.spelling, None
    heard = {TRAIN if name not in listed.sets else name for name in opened}
    if inputs.lm:
        with problems.noting():
            check_arpa(inputs.lm, problems)
    if words:
        assert spelling
        said = set().union(*listed.vocabularies.values())
        lexicon = words.gaps.roughly_filled(words.lexicon, said)
        if not (spelling.path or said <= lexicon.pronunciations.keys()):
            lexicon = spelling.lexicon(said)
        problems.warnings += words.lexicon.skipped
        check_case(listed, words, problems)
        if spelling.guesses:
            check_gaps(listed, words, problems)
    summaries = {}
    for name, utterances in listed.sets.items():
        seconds = measure_seconds(utterances, config, problems, name in heard, most_costly)
        check_transcripts(utterances, problems)
        left_out: set[str] = set()
        if spelling and lexicon and words:
            if not spelling.guesses:
                left_out = check_spelling(name, utterances, listed.vocabularies[name], lexicon, problems)
            if name in (TRAIN, DEV):
                check_longest(utterances, seconds, problems)
                examples = Examples(name, options, inputs, config)
                left_out = examples.check(seconds, left_out, lexicon, words, problems)
        summaries[name] = Summary(
            len(utterances),
            len({each.speaker for each in utterances}),
            round(math.fsum(each for each in seconds if not math.isnan(each)), 3),
            sum(len(each.words) for each in utterances),
            len(left_out) if name == TRAIN else 0,
        )
    _check_pairing(options, listed, problems)
    _check_speeds(options, inputs.sets[TRAIN], problems)
    judged = inputs if held_out else listed
    if words:
        check_language_model(options, judged, words, problems)
    if opened:
        check_dimensions(listed.sets, options, config, problems)
        # A run compares the features themselves, later.
        listens = most_costly is None
        check_overlap(
            judged.sets, problems, config, listens * sum(each.seconds for each in summaries.values())
        )
    return summaries


def _check_speeds(options: Options, train: Sequence[Utterance], problems: Problems) -> None:
    """A copy at another speed must not get the id of an utterance that is there."""
    prefixes = tuple(filter(None, map(speed_prefix, options.speeds)))
    copies = [each for each in train if each.id.startswith(prefixes) and not each.features]
    ids = {each.id for each in train} if copies and 1 in options.speeds else set()
    if copy := next((each for each in copies if each.id.partition("-")[2] in ids), None):
        problem = f"{copy.id} is a copy at another speed, which the run would make again. Add speeds=1."
        problems.error("duplicate-id", *place_of(copy), problem)


def _check_pairing(options: Options, inputs: Inputs, problems: Problems) -> None:
    has_words = OBJECTIVES[options.objective].has_words
    for name, utterances in inputs.sets.items():
        check_shared_audio(utterances, problems)
        # Alignments train without words, and a test set of pure noise counts false alarms.
        needs_words = has_words if name == TRAIN else name == DEV or inputs.vocabularies[name]
        if needs_words:
            check_mostly_empty(name, utterances, problems)
