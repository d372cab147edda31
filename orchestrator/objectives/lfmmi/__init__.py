"""Lattice-free MMI from a flat start, as in Kaldi's chain models."""

from typing import Literal

from orchestrator.errors import KorchError
from orchestrator.objectives import Description, Objective
from orchestrator.options import Options, Section, option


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


class Lfmmi(Objective):
    sections = *Objective.sections, ChainOptions
    module, has_kernel = "orchestrator.objectives.lfmmi.batches:ChainCriterion", True
    defaults = {"model": "tdnnf"}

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
        """None, as they belong to one run's tree."""
        return []
