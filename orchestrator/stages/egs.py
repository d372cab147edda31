"""The egs stage: the train and dev sets' labels, as indexes into their features."""

from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path

from orchestrator.base.console import warn
from orchestrator.base.heap import without_cycles
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.options import Options, names_in
from orchestrator.registry import OBJECTIVES
from orchestrator.stages import facts
from orchestrator.stages.data import GUESSES
from orchestrator.stages.features import input_facts, last_step
from orchestrator.stages.step import Context, Outline, Step

EGS = "egs.all"


def example_facts(name: str) -> list[str]:
    labels = [facts.ALPHABET, facts.transcripts(name), facts.pronunciations(name), facts.ALIGNMENTS]
    return [*input_facts(name), *labels, facts.TOPOLOGY, *names_in("egs")]


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    if not options.egs_dir:
        depends = [*example_facts(TRAIN), *example_facts(DEV)]
        after = [*last_step(options, TRAIN), *last_step(options, DEV), *[GUESSES] * outline.guesses]
        reads = [facts.LEXICON, facts.ALIGNMENTS, facts.INIT_MODEL]
        yield Step(EGS, "egs", make_egs, depends, after, reads=reads, places=[experiment.egs])


@without_cycles()
def make_egs(context: Context) -> list[Path]:
    from orchestrator.features.store import FeatureSet

    experiment, options, spelling = context.experiment, context.options, context.plan.spelling
    assert spelling
    texts = {name: context.text(name) for name in (TRAIN, DEV)}
    words = set(chain.from_iterable(words for text in texts.values() for words in text.values()))
    lexicon = spelling.lexicon(words)
    for entry in filterfalse(lexicon.has, spelling.preferred):
        warn(f"{spelling.path} has no entry {entry!r}, which train_pronunciations names.")
    if spelling.guesses:
        # What is still lacking is noise in the dev set, for which the network has no unit.
        has = lexicon.pronunciations.__contains__
        texts[DEV] = {key: tuple(filter(has, words)) for key, words in texts[DEV].items()}
    sets = {name: FeatureSet(experiment.features(name), "none") for name in texts}
    return OBJECTIVES[options.objective].write_egs(experiment.egs, sets, texts, lexicon, options)
