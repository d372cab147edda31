"""Lattice-free MMI from a flat start, as in Kaldi's chain models."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from orchestrator.errors import KorchError
from orchestrator.experiment.paths import TRAIN, Experiment, lender_of
from orchestrator.experiment.stamps import read_facts
from orchestrator.objectives import Description, EgsEstimate, Objective, Sources, Texts
from orchestrator.options import Options, Section, option
from orchestrator.units import SILENCE_NAME

if TYPE_CHECKING:
    from orchestrator.decode.graph import Topology
    from orchestrator.egs.index import Speller
    from orchestrator.experiment.digests import Digests
    from orchestrator.features.store import FeatureSet
    from orchestrator.recipe.resolve import Inputs
    from orchestrator.staleness.run import Run
    from orchestrator.units.lexicon import Lexicon


_TOPOLOGY = "the chain topology"


class ChainOptions(Section):
    phone_context: Literal["monophone", "biphone"] = option(
        "biphone", "egs", "LF-MMI: whether a unit depends on the phone before it."
    )
    min_biphone_count: int = option(100, "egs", "LF-MMI: a rarer biphone shares its phone's unit.", ge=1)
    phone_lm_order: int = option(4, "egs", "LF-MMI: the order of the denominator's n-gram.", ge=2, le=4)
    num_extra_lm_states: int = option(2000, "egs", "LF-MMI: its most histories of three phones.", ge=0)
    xent_score_weight: float = option(
        0.0, "network", "LF-MMI: how much of the cross-entropy output is added to the decoder's scores.", ge=0
    )
    leaky_hmm_coefficient: float = option(
        0.1, "train", "LF-MMI: the weight of a jump to any state of the denominator.", ge=1e-8, le=1
    )
    l2_regularize: float = option(5e-5, "train", "LF-MMI: the penalty on its squared outputs.", ge=0)
    xent_regularize: float = option(0.1, "train", "LF-MMI: the weight of the cross-entropy output.", ge=0)


@dataclass
class _Tree(Sources):
    topology: str

    def facts(self, digests: "Digests") -> dict[str, str]:
        return {_TOPOLOGY: self.topology}


class Lfmmi(Objective):
    sections = *Objective.sections, ChainOptions
    module, has_kernel = "orchestrator.objectives.lfmmi.batches:ChainCriterion", True
    defaults = {"model": "tdnnf"}
    all_pronunciations = True

    def check(self, options: Options) -> None:
        own = ChainOptions.of(options)
        if options.search != "beam":
            raise KorchError(f"search={options.search} does not go with objective=lfmmi. Set search to beam.")
        if own.xent_score_weight and not own.xent_regularize:
            raise KorchError(
                "xent_score_weight decodes with an output that xent_regularize=0 leaves untrained. "
                "Set both to 0, or neither."
            )

    def output_dim(self, description: Description) -> int:
        """The chain's output for each pdf, and the cross-entropy's."""
        return int(2 * description["num_pdfs"])

    def output_names(self, description: Description) -> list[str]:
        from orchestrator.objectives.lfmmi.tree import biphone_names

        if "biphones" not in description:
            return []
        biphones = biphone_names(description["units"], description["biphones"])
        units = [SILENCE_NAME, *description["units"], *map(" ".join, biphones)]
        return [f"{unit}/{head + pdf}" for head in (0, 2) for unit in units for pdf in (0, 1)]

    def read_sources(self, options: Options, inputs: "Inputs") -> Sources:
        from orchestrator.recipe.init_model import InitModel

        topology = "a pdf for a phone's first frame, and one for the rest"
        if not (options.init_model and options.init_vocabulary):
            return _Tree(topology)
        if not options.egs_dir:
            return _Tree(f"{topology}, with the biphones of {InitModel.read(options.init_model).checksum}")
        known = read_facts(Experiment(lender_of(options.egs_dir))) or read_facts(Experiment(options.exp))
        return _Tree((known or {}).get(_TOPOLOGY, topology))

    def speller(self, lexicon: "Lexicon") -> "Speller":
        from orchestrator.objectives.lfmmi.egs import ChainSpeller

        return ChainSpeller(lexicon, lexicon.pronunciations)

    def write_egs(
        self,
        folder: Path,
        sets: "Mapping[str, FeatureSet]",
        texts: Texts,
        lexicon: "Lexicon",
        options: Options,
    ) -> list[Path]:
        from orchestrator.objectives.lfmmi.egs import write_chain_egs

        return write_chain_egs(folder, sets, texts, lexicon, options)

    def topology(self, lexicon: "Lexicon", text: Iterable[Sequence[str]], options: Options) -> "Topology":
        from orchestrator.objectives.lfmmi.egs import inherited_biphones
        from orchestrator.objectives.lfmmi.topology import topology_of
        from orchestrator.objectives.lfmmi.tree import Tree

        return topology_of(
            Tree.estimate(lexicon, text, ChainOptions.of(options), inherited_biphones(options))
        )

    def trained_topology(self, description: Description) -> "Topology":
        from orchestrator.objectives.lfmmi.topology import topology_of
        from orchestrator.objectives.lfmmi.tree import Tree

        biphones = [(before, phone) for before, phone in description["biphones"]]
        return topology_of(Tree([SILENCE_NAME, *description["units"]], biphones))

    def estimate_egs(self, run: "Run") -> EgsEstimate:
        """The measured steps train on the words of one transcript of the usual length."""
        from orchestrator.objectives.lfmmi.graphs import GraphMaker

        lexicon, text = run.lexicon, [each.words for each in run.inputs.sets[TRAIN]]
        assert lexicon
        known = sorted((words for words in text if lexicon.pronunciations.keys() >= set(words)), key=len)
        maker = GraphMaker.estimate(
            lexicon, text, known[len(known) // 2] if known else (), ChainOptions.of(run.options)
        )
        return EgsEstimate(maker.tree.num_pdfs, write=maker.write)
