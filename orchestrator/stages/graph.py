"""The decoding graph. It is made before training, so that a bad LM shows before days of it, not after."""

from collections.abc import Iterator
from pathlib import Path

from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import GRAPH
from orchestrator.options import Options, names_in
from orchestrator.recipe.init_model import carried_lm
from orchestrator.stages import facts
from orchestrator.stages.data import DATA, GUESSES
from orchestrator.stages.step import Context, Outline, Step

_GRAPH_FACTS = [
    "search",
    "graph_size",
    "open_vocabulary",
    facts.LEXICON,
    facts.ALPHABET,
    facts.LM,
    facts.LM_WORDS,
    facts.transcripts(TRAIN),
    facts.KALDI_GRAPH,
    facts.ALIGNMENTS,
    facts.TOPOLOGY,
    "phone_context",
    "min_biphone_count",
]
SEARCH_FACTS = [*_GRAPH_FACTS, *names_in("search", "sweep")]


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    if options.decodes:
        after = [DATA, *[GUESSES] * outline.guesses]
        reads = [facts.LEXICON, facts.LM, facts.KALDI_GRAPH, facts.INIT_MODEL]
        yield Step(GRAPH, "decode", make_graph, _GRAPH_FACTS, after, reads=reads, places=[experiment.graph])


def make_graph(context: Context) -> list[Path]:
    from orchestrator.decode.vocabulary import prepare_search

    plan, text = context.plan, context.text(TRAIN).values()
    assert plan.spelling
    first = carried_lm(context.options, plan.lm)
    dev = context.text(DEV).values() if context.options.lm_texts else ()
    return prepare_search(context.options, plan.spelling, plan.lm, text, context.experiment.graph, first, dev)
