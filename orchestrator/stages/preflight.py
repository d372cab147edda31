"""All that is read and refused before the first job. `korch check` and a run both go through here."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from orchestrator.base.heap import without_cycles
from orchestrator.corpus.problems import Problems
from orchestrator.experiment.paths import DEV, TRAIN
from orchestrator.networks.user.source import check_defined, is_user_module, source_digest
from orchestrator.recipe.autotune import Fit, fit_options
from orchestrator.recipe.resolve import Inputs, ResolvedOptions, feature_config_for, read_inputs
from orchestrator.registry import NETWORKS, OBJECTIVES
from orchestrator.train.schedule import check_ramp_fits
from orchestrator.units.guesses import Words, match_words
from orchestrator.units.lm_words import read_lm_text

if TYPE_CHECKING:
    from orchestrator.check import Summary
    from orchestrator.objectives import Sources


class Preflight:
    """Making one does what each start of a run needs. `check` does the rest, which a resumed run can skip."""

    @without_cycles()
    def __init__(
        self,
        options: ResolvedOptions,
        *,
        uses_gpus: Callable[[], bool] = lambda: False,
        opens_audio: bool = True,
        on_listed: Callable[[Inputs], None] | None = None,
    ) -> None:
        """`on_listed` is called between the reading of the lists and that of the files which they go with."""
        self.problems = Problems()
        self.inputs = read_inputs(options, self.problems)
        if on_listed:
            on_listed(self.inputs)
        for name, own in self.inputs.sets.items():
            if own and own[0].features:
                NETWORKS[options.model].check_ready_made(f"the {name} set")
        train = self.inputs.sets[TRAIN]
        self.feature_config = feature_config_for(options, train, opens_audio=opens_audio)
        self.words = self._match_words(options)
        self.fit = Fit(options, options.defaults)
        self.sources: Sources | None = None
        if self.problems.errors:
            return
        if opens_audio:
            self.fit = fit_options(
                options, train, self.feature_config, self.words.lexicon if self.words else None, uses_gpus
            )
            options = self.fit.options
        with self.problems.noting():
            objective = OBJECTIVES[options.objective]
            self.sources = objective.read_sources(options, self.inputs)
            if objective.has_words and (opens_audio or "num_jobs_final" in options.chosen):
                speeds = 1 if train[0].features else len(options.speeds)
                check_ramp_fits(options, len(train) * speeds)
        if is_user_module(options.model):
            source_digest(options.model)
            check_defined(options.model)

    def check(
        self, opened: Collection[str], most_costly: int | None = None, *, held_out: bool = False
    ) -> dict[str, "Summary"]:
        from orchestrator.check import check_inputs

        read = self.fit.options, self.inputs, self.words, self.feature_config
        return check_inputs(*read, self.problems, opened, most_costly, held_out)

    def _match_words(self, options: ResolvedOptions) -> Words | None:
        """A language model that cannot be read does not hide the faults of the lexicon."""
        spelling, vocabularies = self.inputs.spelling, self.inputs.vocabularies
        train, dev = vocabularies[TRAIN], vocabularies.get(DEV, set())
        counts = None
        with self.problems.noting():
            text = spelling and read_lm_text(options, spelling, train)
            counts = text.counts() if text else None
        for lm in dict.fromkeys([self.inputs.lm, None]):
            with self.problems.noting():
                return match_words(spelling, train, dev, lm, counts) if spelling else None
        return None
