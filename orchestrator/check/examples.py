"""Which utterances the egs will leave out, and whether that leaves enough to train on."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median_high
from typing import NamedTuple

from orchestrator.base.wording import counted
from orchestrator.check.places import place_of
from orchestrator.check.words import fate_in
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.utterance import Utterance
from orchestrator.egs.index import MOST_LEFT_OUT
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.features.config import FeatureConfig
from orchestrator.recipe.resolve import Inputs, ResolvedOptions
from orchestrator.registry import OBJECTIVES
from orchestrator.units.guesses import Words
from orchestrator.units.lexicon import Lexicon

_UNSPELT = (
    "Check that the lexicon or alphabet matches the transcripts; "
    "text_case= and punctuation=remove can make it."
)
_TOO_SHORT = "They are too short. Check their transcripts, or lower frame_subsampling_factor."


class _Short(NamedTuple):
    """An utterance that is too short for its labels at some speed."""

    utterance: Utterance
    seconds: float
    want: str
    outputs: dict[float, int]
    """For each speed at which it is."""


class Examples:
    """Of the train or the dev set as it is listed, so with any part that is held out."""

    def __init__(self, name: str, options: ResolvedOptions, inputs: Inputs, config: FeatureConfig) -> None:
        self._name, self._options, self._inputs, self._config = name, options, inputs, config
        self._utterances = inputs.listed.sets[name]
        self._speeds = self._speeds_of(name)

    def check(
        self, seconds: Sequence[float], unspelt: set[str], lexicon: Lexicon, words: Words, problems: Problems
    ) -> set[str]:
        """The ids of those that are left out. `lexicon` has the shortest guesses that there can be."""
        timed: Iterable[tuple[Utterance, float]] = zip(self._utterances, seconds, strict=True)
        if guessed := sorted(self._inputs.listed.vocabularies[self._name].intersection(words.gaps.guessed)):
            # Guessing takes a while, so it is done only if the verdict may depend on it.
            doubtful = list(self._too_short(timed, lexicon.adding(words.guesser.longest(guessed), guessed)))
            timed = [each[:2] for each in doubtful]
            if self._fault(doubtful, unspelt):
                lexicon = lexicon.adding(words.guesser.guess(guessed), guessed)
        short, left_out = list(self._too_short(timed, lexicon)), set(unspelt)
        usual, subsampling = median_high(self._speeds), self._options.frame_subsampling_factor
        for each, length, want, outputs in short:
            if usual in outputs:
                left_out.add(each.id)
                problem = (
                    f"{each.id} is too short for its transcript: {length / usual:.2f} s give "
                    f"{counted(outputs[usual], 'output')} at frame_subsampling_factor={subsampling}, "
                    f"and {want}. {fate_in(self._name)}"
                )
                problems.warn("too-short", *place_of(each), problem)
        if fault := self._fault(short, unspelt):
            problems.error("mostly-left-out", place_of(self._utterances[0])[0], None, fault)
        return left_out

    def _speeds_of(self, name: str) -> list[float]:
        is_ready_made = self._utterances and self._utterances[0].features
        return [1.0] if is_ready_made else self._options.speeds_of(name)

    def _too_short(self, timed: Iterable[tuple[Utterance, float]], lexicon: Lexicon) -> Iterator[_Short]:
        config, subsampling = self._config, self._options.frame_subsampling_factor
        speller = OBJECTIVES[self._options.objective].speller(lexicon)
        rate, shift_seconds, fastest = config.sample_rate, config.frame_shift_seconds, max(1, *self._speeds)
        shift, window = (int(rate * float(config[each]) / 1000) for each in ("frame-shift", "frame-length"))
        # As Kaldi counts frames.
        spare = shift - window if config["snip-edges"] else shift // 2

        def count_outputs(each: Utterance, length: float) -> int:
            frames = (
                round(length / shift_seconds) if each.features else (round(length * rate) + spare) // shift
            )
            return -(-frames // subsampling) if frames > 0 else 0

        for each, length in timed:
            if math.isnan(length):
                continue
            try:
                labels = speller.labels(each.words)
            except KeyError:
                continue
            if want := speller.want(labels, count_outputs(each, length / fastest)):
                # A part that is held out is heard at its own speed.
                outputs = {speed: count_outputs(each, length / speed) for speed in {1.0, *self._speeds}}
                too_few = {speed: count for speed, count in outputs.items() if speller.want(labels, count)}
                yield _Short(each, length, want, too_few)

    def _fault(self, short: Sequence[_Short], unspelt: set[str]) -> str | None:
        """By the rules of the egs and the schedule, which count each speed's copy."""
        failing: Mapping[str, Iterable[float]] = {each.utterance.id: each.outputs for each in short}
        for part in ((TRAIN, DEV) if self._inputs.whole else (self._name,)) if short or unspelt else ():
            utterances, speeds = self._inputs.sets[part], self._speeds_of(part)
            total = len(utterances) * len(speeds)
            lost = len(speeds) * sum(each.id in unspelt for each in utterances)
            lost += sum(speed in speeds for each in utterances for speed in failing.get(each.id, ()))
            kind = "training" if part == TRAIN else "held-out" if self._inputs.whole else "dev"
            copies = ", with their copies at other speeds," * (len(speeds) > 1)
            problem = f"{lost:,} of {total:,} {kind} utterances{copies} cannot be examples"
            if lost > MOST_LEFT_OUT * total:
                advice = _UNSPELT if unspelt else _TOO_SHORT
                return f"{problem}, which is over half. {advice}" + " Or give dev=." * (kind == "held-out")
            jobs = self._options.num_jobs_final
            if part == TRAIN and "num_jobs_final" in self._options.chosen and total - lost < jobs <= total:
                return f"{problem}, so the ramp cannot reach num_jobs_final={jobs}. Set it to {total - lost}."
        return None
