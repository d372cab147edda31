"""The egs stage: the train and dev sets' labels, as indexes into their features."""

from collections.abc import Iterator
from itertools import chain, filterfalse
from pathlib import Path

from orchestrator.base.console import warn
from orchestrator.base.garbage import without_cycles
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.options import Options, names_in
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
        work = make_aligned_egs if options.ali else make_egs
        reads = [facts.LEXICON, facts.ALIGNMENTS]
        yield Step(EGS, "egs", work, depends, after, reads=reads, places=[experiment.egs])


def make_aligned_egs(context: Context) -> list[Path]:
    from orchestrator.features.store import FeatureSet
    from orchestrator.objectives.nnet2.egs import write_aligned_egs

    experiment, options = context.experiment, context.options
    assert options.ali and options.lang
    sets = {name: FeatureSet(experiment.features(name), "none") for name in (TRAIN, DEV)}
    return write_aligned_egs(experiment.egs, sets, options.ali, options.lang)


@without_cycles()
def make_egs(context: Context) -> list[Path]:
    from orchestrator.egs.index import write_egs
    from orchestrator.features.store import FeatureSet
    from orchestrator.objectives.lfmmi.egs import write_chain_egs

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
    if options.objective == "lfmmi":
        return write_chain_egs(experiment.egs, sets, texts, lexicon, options)
    subsampling = options.frame_subsampling_factor
    written = []
    for name, text in texts.items():
        written += write_egs(experiment.egs, name, sets[name], text, lexicon, subsampling)
    return written
