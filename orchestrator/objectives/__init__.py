"""What training maximises, and all that follows from that choice. The stages reach it by the registry."""

import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from orchestrator.experiment.paths import Experiment
from orchestrator.options import Options, Part, Section
from orchestrator.options.core import SpeechOptions, StepOptions

if TYPE_CHECKING:
    from orchestrator.base.tensors import Array
    from orchestrator.decode.graph import Topology
    from orchestrator.egs.index import Speller
    from orchestrator.experiment.digests import Digests
    from orchestrator.features.store import FeatureSet
    from orchestrator.options.scaling import Speech
    from orchestrator.recipe.resolve import Inputs
    from orchestrator.slots.pool import Pool
    from orchestrator.stages.step import Outline, Step
    from orchestrator.staleness.run import Run
    from orchestrator.train.criterion import Criterion
    from orchestrator.train.plan import Amounts, TrainingPlan
    from orchestrator.units.lexicon import Lexicon

Description = Mapping[str, Any]
Texts = Mapping[str, Mapping[str, Sequence[str]]]
"""The transcripts, by set and utterance."""


class Sources:
    """What an objective's results depend on besides the corpus, once that has passed its checks."""

    def facts(self, digests: "Digests") -> dict[str, str]:
        return {}

    def archives(self) -> dict[str, list[Path]]:
        """The files that the objective's `named_files` point to."""
        return {}


class EgsEstimate(NamedTuple):
    """What `korch plan` needs in place of the egs."""

    units: int
    ivector_dim: int = 0
    label_bytes: int = 0
    """For each frame."""
    write: Callable[[Path], object] | None = None
    """Leaves in a folder what the criterion's made-up examples need."""


class Objective(Part):
    """The driver's side. As it stands, it trains on transcripts, with a blank besides their units.

    Methods import what they need, since most jobs call none of them.
    """

    sections: tuple[type[Section], ...] = SpeechOptions, StepOptions
    module: str
    """The `Criterion`, which is the worker's side, as `module:Class`."""
    has_kernel = False
    """Whether that has one, so that a GPU without it is slower than it should be."""
    guests: Collection[tuple[str, str]] = ()
    """The parts of other families that go with it too, each as an option and its value."""
    has_corpus = True
    """Whether it reads the sets that `train`, `dev` and `test` name. If not, they are empty."""
    has_words = True
    """Whether it trains on transcripts. If not, it has no units or LM, and its own kind of `init_model`."""
    all_pronunciations = False
    """Whether it trains on more than the first of each word."""

    @cached_property
    def criterion(self) -> "Criterion":
        made: Criterion = pkgutil.resolve_name(self.module)()
        return made

    def output_dim(self, description: Description) -> int:
        return len(self.output_names(description))

    def output_names(self, description: Description) -> list[str]:
        """Fine-tuning keeps the outputs whose names both models have."""
        return ["", *description["units"]]

    def decodes(self, options: Options) -> bool:
        return True

    def search(self, options: Options) -> Literal["beam", "greedy", "hmm"]:
        return options.search

    def handed_down(self, init_model: Path, experiment: Experiment) -> dict[str, Any]:
        """The options that a model of its own format settles. Only one without `has_words` is asked."""
        return {}

    def fitted(self, options: Options, chosen: Collection[str], speech: "Speech") -> dict[str, Any]:
        """The defaults that suit so much training speech."""
        from orchestrator.recipe.autotune import fitted_defaults

        return fitted_defaults(speech, chosen)

    def check_needs(self, options: Options) -> None:
        """Before any input is read."""

    def named_files(self, options: Options, sets: Iterable[str]) -> dict[str, list[Path]]:
        """Its own input, by what a step `reads`. They must not change during a run."""
        return {}

    def read_sources(self, options: Options, inputs: "Inputs") -> Sources | None:
        """Before any job starts, so that their faults show."""
        return None

    def steps(self, usual: "list[Step]", options: Options, outline: "Outline") -> "Iterable[Step]":
        """It may add to those of the stages, leave some out, or give them other work."""
        return usual

    def speller(self, lexicon: "Lexicon") -> "Speller":
        from orchestrator.egs.index import Speller

        return Speller(lexicon)

    def write_egs(
        self,
        folder: Path,
        sets: "Mapping[str, FeatureSet]",
        texts: Texts,
        lexicon: "Lexicon",
        options: Options,
    ) -> list[Path]:
        from orchestrator.egs.index import write_egs

        rest = lexicon, options.frame_subsampling_factor, self.speller(lexicon)
        return [path for name in sets for path in write_egs(folder, name, sets[name], texts[name], *rest)]

    def topology(
        self, lexicon: "Lexicon", text: Iterable[Sequence[str]], options: Options
    ) -> "Topology | None":
        """From the network's outputs to the units. None is the one with a blank."""
        return None

    def trained_topology(self, description: Description) -> "Topology | None":
        """The same, of a finished model."""
        return None

    def complete(self, kept: Experiment, experiment: Experiment, options: Options) -> None:
        """Gives training that was set aside half-way, and now has a final model, what its steps would add."""

    def estimate_egs(self, run: "Run") -> EgsEstimate:
        assert run.lexicon
        return EgsEstimate(len(run.lexicon.units))

    def amounts(self, experiment: Experiment, options: Options) -> "Amounts":
        """Of the examples, once they are made."""
        from orchestrator.train.plan import stored_amounts

        return stored_amounts(experiment, options)

    def plan(self, options: Options, amounts: "Amounts") -> "TrainingPlan":
        from orchestrator.train.plan import plan_utterances

        return plan_utterances(options, amounts)

    def log_progress(
        self, experiment: Experiment, iteration: int, tensors: "Mapping[str, Array]", fields: Description
    ) -> None:
        """Of a new checkpoint, while the next iteration runs. The one before is still on the disk."""

    def combine(
        self, experiment: Experiment, options: Options, late: range, pool: "Pool", features: Description
    ) -> None:
        """Writes the final model, from the `late` checkpoints. `features` says how its input is computed."""
        from orchestrator.train.combine import best_mean

        best_mean(experiment, options, late, pool, features)
