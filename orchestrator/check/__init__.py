"""Checks of a corpus beyond its lists: its audio, its words, and how the two fit. They write nothing."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.base.garbage import without_cycles
from orchestrator.check.dimensions import check_dimensions
from orchestrator.check.overlap import check_overlap
from orchestrator.check.pairing import check_mostly_empty, check_shared_audio
from orchestrator.check.places import place_of
from orchestrator.check.sound import check_lengths, measure_seconds
from orchestrator.check.words import (
    check_case,
    check_gaps,
    check_language_model,
    check_spelling,
    check_transcripts,
)
from orchestrator.corpus.arpa import check_arpa
from orchestrator.corpus.problems import Problems
from orchestrator.egs.index import MOST_LEFT_OUT
from orchestrator.egs.labels import ChainSpeller, Speller
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.features.config import FeatureConfig
from orchestrator.options import Options
from orchestrator.recipe.resolve import Inputs, ResolvedOptions
from orchestrator.units.guesses import Words, match_words


class Scope(NamedTuple):
    heard: Collection[str]
    """The sets whose audio is opened."""
    most_costly: int | None = None
    """The most pipes and ready-made matrices that are read in a set."""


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
    options: ResolvedOptions, inputs: Inputs, config: FeatureConfig, problems: Problems, scope: Scope
) -> dict[str, Summary]:
    spelling, lexicon = inputs.spelling, None
    if inputs.lm:
        with problems.noting():
            check_arpa(inputs.lm, problems)
    if words := _match_words(inputs, problems):
        assert spelling
        said = set().union(*inputs.vocabularies.values())
        lexicon = words.gaps.roughly_filled(words.lexicon, said) if spelling.path else spelling.lexicon(said)
        problems.warnings += words.lexicon.skipped
        check_case(inputs, words, problems)
        if spelling.guesses:
            check_gaps(inputs, words, problems)
    summaries = {}
    for name, utterances in inputs.sets.items():
        seconds = measure_seconds(utterances, config, problems, name in scope.heard, scope.most_costly)
        check_transcripts(utterances, problems)
        left_out: set[str] = set()
        if lexicon:
            left_out = check_spelling(name, utterances, inputs.vocabularies[name], lexicon, problems)
            if name in (TRAIN, DEV):
                chain = options.objective == "lfmmi"
                speller = ChainSpeller(lexicon, lexicon.pronunciations) if chain else Speller(lexicon)
                subsampling = options.frame_subsampling_factor
                left_out |= check_lengths(name, utterances, seconds, speller, config, subsampling, problems)
        if name == TRAIN and len(left_out) > MOST_LEFT_OUT * len(utterances):
            problem = (
                f"{len(left_out):,} of {len(utterances):,} training utterances would be left out, which is "
                "over half. Check that the lexicon or alphabet matches the transcripts; text_case= and "
                "punctuation=remove can make it."
            )
            problems.error("mostly-left-out", place_of(utterances[0])[0], None, problem)
        summaries[name] = Summary(
            len(utterances),
            len({each.speaker for each in utterances}),
            round(math.fsum(each for each in seconds if not math.isnan(each)), 3),
            sum(len(each.words) for each in utterances),
            len(left_out) if name == TRAIN else 0,
        )
    _check_pairing(options, inputs, problems)
    if words:
        check_language_model(options, inputs, words, problems)
    if scope.heard:
        check_dimensions(inputs.sets, options, config, problems)
        # A run compares the features themselves, later.
        listens = scope.most_costly is None
        check_overlap(
            inputs.sets, problems, config, listens * sum(each.seconds for each in summaries.values())
        )
    return summaries


def _check_pairing(options: Options, inputs: Inputs, problems: Problems) -> None:
    sets = dict(inputs.sets)
    # A run has held its dev set out by now, and must judge the lists as `korch check` does.
    if not options.dev and DEV in sets:
        sets[TRAIN] = sets[TRAIN] + sets.pop(DEV)
    for name, utterances in sets.items():
        check_shared_audio(utterances, problems)
        # Alignments train without words, and a test set of pure noise counts false alarms.
        needs_words = not options.ali if name == TRAIN else name == DEV or inputs.vocabularies[name]
        if needs_words:
            check_mostly_empty(name, utterances, problems)


def _match_words(inputs: Inputs, problems: Problems) -> Words | None:
    """A language model that cannot be read does not hide the faults of the lexicon."""
    train, dev = inputs.vocabularies[TRAIN], inputs.vocabularies.get(DEV, set())
    for lm in dict.fromkeys([inputs.lm, None]):
        with problems.noting():
            return match_words(inputs.spelling, train, dev, lm) if inputs.spelling else None
    return None
