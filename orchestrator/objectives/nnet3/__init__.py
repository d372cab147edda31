"""Kaldi's nnet3 chain training, on Kaldi's own egs and models. `korch chain` is its command."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import BeforeValidator

from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.networks import NetworkSpec
from orchestrator.objectives import Description, Objective, Sources
from orchestrator.objectives.nnet3.rules import MinibatchSizes, dropout_at
from orchestrator.optimizers import OptimizerSpec
from orchestrator.options import Options, Section, default_of, option
from orchestrator.options.section import UserPath, as_text

if TYPE_CHECKING:
    from orchestrator.base.tensors import Array
    from orchestrator.recipe.resolve import Inputs
    from orchestrator.slots.pool import Pool
    from orchestrator.stages.step import Outline, Step
    from orchestrator.train.plan import Amounts, TrainingPlan

_FOR_A_CORPUS = (
    "recipe train dev test init_model egs_dir cmvn num_hidden_layers samples_per_iter minibatch_size"
)
_Text = Annotated[str, BeforeValidator(as_text)]


class Nnet3Options(Section):
    cegs_dir: UserPath | None = option(None, "input", "Kaldi's chain egs; by default `egs` in `exp`.")
    frame_subsampling_factor: int = option(3, "egs", "Input frames for each output frame.", ge=1, le=8)
    leaky_hmm_coefficient: float = option(1e-5, "train", "The weight of a jump to any state.", gt=0, lt=1)
    l2_regularize: float = option(0.0, "train", "The penalty on the squared outputs.", ge=0)
    xent_regularize: float = option(0.0, "train", "The weight of the cross-entropy output.", ge=0)
    apply_deriv_weights: bool = option(True, "train", "Whether the egs' weights for their frames count.")
    num_chunk_per_minibatch: _Text = option("128", "train", "The sizes of minibatches, such as `128,64`.")
    shuffle_buffer_size: int = option(5000, "train", "The chunks that a job's shuffle holds.", ge=0)
    dropout_schedule: _Text = option("", "train", "As Kaldi's, such as `0,0@0.2,0.5@0.5,0`.")
    proportional_shrink: float = option(
        0.0, "train", "Shrinks the weights before a job, per unit of rate.", ge=0
    )
    do_final_combination: bool = option(True, "train", "Whether the final model may be a mean of late ones.")
    max_objective_evaluations: int = option(30, "train", "The most means that are tried for that.", ge=1)
    remove_egs: bool = option(False, "running", "Whether the archives in `exp` go once training is done.")


class Nnet3SgdOptions(Section):
    max_param_change: float = option(2.0, "train", "Caps the whole network's change. 0 is off.", ge=0)
    momentum: float = option(0.0, "train", "The share of a change that the next step repeats.", ge=0, lt=1)


class Nnet3Spec(NetworkSpec):
    family, module = "nnet3", "orchestrator.objectives.nnet3.network:Nnet3Network"


class Nnet3SgdSpec(OptimizerSpec):
    family, sections = "nnet3", (Nnet3SgdOptions,)
    build = "orchestrator.objectives.nnet3.update:Nnet3Sgd"


class Nnet3Chain(Objective):
    family, sections, has_kernel = "nnet3", (Nnet3Options,), True
    module = "orchestrator.objectives.nnet3.criterion:ChainCriterion"
    guests = (("optimizer", "muon"),)
    has_corpus = has_words = False
    # Those of Kaldi's train.py. The network brings its own noise.
    defaults = {
        "model": "nnet3",
        "optimizer": "nnet3",
        "speeds": [1.0],
        "num_jobs_initial": 1,
        "initial_effective_lrate": 0.0002,
        "final_effective_lrate": 0.00002,
        "wer_every": 1,
        **dict.fromkeys(["dropout", "frequency_mask", "time_mask"], 0.0),
    }

    def check(self, options: Options) -> None:
        own = Nnet3Options.of(options)
        parsers: dict[str, Callable[[str], object]] = {
            "num_chunk_per_minibatch": MinibatchSizes.parse,
            "dropout_schedule": lambda text: dropout_at(text, 0),
        }
        for name, parse in parsers.items():
            try:
                parse(getattr(own, name))
            except ValueError as error:
                raise KorchError(f"{name}={getattr(own, name)} is not valid: {error}.") from None
        fastest = max(options.initial_effective_lrate, options.final_effective_lrate) * options.num_jobs_final
        if own.proportional_shrink * fastest >= 0.5:
            raise KorchError(
                f"proportional_shrink={own.proportional_shrink} may halve the weights in one iteration. "
                f"Keep it below {0.5 / fastest:.3g}."
            )

    def decodes(self, options: Options) -> bool:
        return False

    def check_needs(self, options: Options) -> None:
        for name in _FOR_A_CORPUS.split():
            if getattr(options, name) != default_of(name, options.objective):
                raise KorchError(f"{name} has no meaning with Kaldi's chain egs and 0.mdl. Leave it out.")

    def named_files(self, options: Options, sets: Iterable[str]) -> dict[str, list[Path]]:
        from orchestrator.objectives.nnet3.inputs import named_files

        return named_files(options)

    def read_sources(self, options: Options, inputs: "Inputs") -> Sources:
        from orchestrator.objectives.nnet3.inputs import ChainSources

        sources = ChainSources(options)
        self.plan(options, self.amounts(Experiment(options.exp), options))
        return sources

    def steps(self, usual: "list[Step]", options: Options, outline: "Outline") -> "Iterable[Step]":
        from orchestrator.objectives.nnet3.training import chain_steps

        return chain_steps(usual, options)

    def log_progress(
        self, experiment: Experiment, iteration: int, tensors: "Mapping[str, Array]", fields: Description
    ) -> None:
        from orchestrator.objectives.nnet3.logs import write_progress

        write_progress(experiment, iteration, tensors, fields["network"])

    def amounts(self, experiment: Experiment, options: Options) -> "Amounts":
        from orchestrator.objectives.nnet3.inputs import ChainEgs

        return ChainEgs.of(options).amounts()

    def plan(self, options: Options, amounts: "Amounts") -> "TrainingPlan":
        from orchestrator.objectives.nnet3.training import plan_chain

        return plan_chain(options, amounts)

    def combine(
        self, experiment: Experiment, options: Options, late: range, pool: "Pool", features: Description
    ) -> None:
        from orchestrator.objectives.nnet3.training import combine_chain

        combine_chain(experiment, options, late, pool)
