"""Connectionist temporal classification, with the blank in column 0."""

from typing import Annotated

from pydantic import Field

from orchestrator.objectives import Objective
from orchestrator.options import Section, option
from orchestrator.options.section import CommaList


class CtcOptions(Section):
    train_pronunciations: CommaList[Annotated[str, Field(pattern=r"\S\s+\S")]] = option(
        [], "egs", "Entries of the lexicon, such as `A EY`, to train on in place of a word's first."
    )


class Ctc(Objective):
    sections = *Objective.sections, CtcOptions
    module, has_kernel = "orchestrator.objectives.ctc.loss:CtcCriterion", True
