"""Connectionist temporal classification, with the blank in column 0."""

from collections.abc import Collection
from typing import Any

from orchestrator.objectives import Objective
from orchestrator.options import Options
from orchestrator.options.scaling import Speech
from orchestrator.units.lexicon import PreferenceOptions


class Ctc(Objective):
    sections = *Objective.sections, PreferenceOptions
    module, has_kernel = "orchestrator.objectives.ctc.loss:CtcCriterion", True

    def fitted(self, options: Options, chosen: Collection[str], speech: Speech) -> dict[str, Any]:
        from orchestrator.recipe.autotune import RATES, fitted_to_ramp

        fitted = super().fitted(options, chosen, speech)
        # These go together, so naming one leaves the others as they are.
        if {"minibatch_size", *RATES}.isdisjoint(chosen):
            usual = {name: value for name, value in fitted.items() if name not in chosen}
            usual["minibatch_size"] = options.default_values()["minibatch_size"]
            fitted |= fitted_to_ramp(options.model_copy(update=usual), speech.utterances)
        return fitted
