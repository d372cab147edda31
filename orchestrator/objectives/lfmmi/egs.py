"""Egs for LF-MMI. An example's labels are its words, from which its numerator graph is made."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from orchestrator.base.console import say
from orchestrator.base.tensors import Array
from orchestrator.egs.index import Speller, write_egs
from orchestrator.experiment.paths import TRAIN, Experiment, lender_of
from orchestrator.features.store import FeatureSet
from orchestrator.objectives.lfmmi import ChainOptions
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.objectives.lfmmi.numerators import write_numerators
from orchestrator.objectives.lfmmi.tree import biphone_names
from orchestrator.options import Options
from orchestrator.recipe.init_model import InitModel
from orchestrator.units.lexicon import Lexicon


class ChainSpeller(Speller):
    """For LF-MMI, whose labels are places in the `vocabulary`."""

    def __init__(self, lexicon: Lexicon, vocabulary: Collection[str]) -> None:
        self._type = np.min_scalar_type(len(vocabulary))
        self._encoded = {word: np.array(label, self._type).tobytes() for label, word in enumerate(vocabulary)}
        self._fewest_units = np.array([min(map(len, lexicon.pronunciations[word])) for word in vocabulary])

    def want(self, labels: Array, outputs: int) -> str | None:
        needed = max(1, int(self._fewest_units[labels].sum()))
        return f"its shortest pronunciation needs {needed}" if outputs < needed else None


def write_chain_egs(
    directory: Path,
    sets: Mapping[str, FeatureSet],
    texts: Mapping[str, Mapping[str, Sequence[str]]],
    lexicon: Lexicon,
    options: Options,
) -> list[Path]:
    used = {word for text in texts.values() for words in text.values() for word in words}
    vocabulary = sorted(used & lexicon.pronunciations.keys())
    speller = ChainSpeller(lexicon, vocabulary)
    subsampling = options.frame_subsampling_factor
    written = []
    for name, features in sets.items():
        written += write_egs(directory, name, features, texts[name], lexicon, subsampling, speller)
    maker = GraphMaker.estimate(
        lexicon, texts[TRAIN].values(), vocabulary, ChainOptions.of(options), inherited_biphones(options)
    )
    graph, _ = maker.denominator()
    say(
        f"the chain model has {maker.tree.num_pdfs:,} pdfs, and its denominator graph "
        f"{len(graph.units):,} states and {len(graph.weights):,} arcs"
    )
    for name in sets:
        written += write_numerators(directory, name, maker)
    return [*written, maker.write(directory)]


def inherited_biphones(options: Options) -> list[tuple[str, str]]:
    """Those of the model that is fine-tuned, whose words need them. Borrowed egs have settled that."""
    if not (options.init_model and options.init_vocabulary):
        return []
    if options.egs_dir:
        tree = GraphMaker.read(Experiment(lender_of(options.egs_dir)).egs).tree
        return biphone_names(tree.phones[1:], tree.biphones)
    first = InitModel.read(options.init_model).with_outputs()
    return biphone_names(first["units"], first.get("biphones", ()))
