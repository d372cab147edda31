"""Kaldi's nnet2 training: cross-entropy against its alignments, with its p-norm network."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from orchestrator.corpus.cmvn_opts import cmvn_of_model
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import read_facts
from orchestrator.networks import NetworkSpec
from orchestrator.objectives import Description, EgsEstimate, Objective, Sources
from orchestrator.objectives.nnet2.splicing import parse_splice_indexes
from orchestrator.options import Options, Section, option
from orchestrator.options.section import CommaList, UserPath

if TYPE_CHECKING:
    from orchestrator.recipe.resolve import Inputs
    from orchestrator.slots.pool import Pool
    from orchestrator.stages.step import Outline, Step
    from orchestrator.staleness.run import Run
    from orchestrator.train.plan import Amounts, TrainingPlan


class PnormOptions(Section):
    splice_indexes: str = option(
        "layer0/-4:-3:-2:-1:0:1:2:3:4 layer2/-5:-1:3", "network", "The frames that each hidden layer reads."
    )
    pnorm_input_dim: int = option(3000, "network", "A layer's width before its p-norm.", ge=1, le=65536)
    pnorm_output_dim: int = option(300, "network", "And after it. Equal widths mean ReLU.", ge=1, le=16384)
    bias_stddev: float = option(0.5, "network", "The deviation of a new layer's biases.", ge=0)
    presoftmax_prior_scale_power: float = option(
        -0.25, "network", "Logits are scaled by this power of the priors.", ge=-2, le=2
    )
    lda_dim: int | None = option(None, "network", "The LDA's outputs. Unset: as many as its inputs.", ge=1)
    within_class_factor: float = option(
        0.0001, "network", "The variance that the LDA leaves in a direction that says nothing.", ge=0
    )
    add_layers_period: int = option(2, "network", "Iterations between new hidden layers.", ge=1)
    mix_up: int = option(0, "network", "Softmax units from half of the data on. 0 is off.", ge=0, le=10**6)


class PnormSpec(NetworkSpec):
    family, sections = "nnet2", (PnormOptions,)
    module = "orchestrator.objectives.nnet2.network:Pnorm"

    def check(self, options: Options) -> None:
        own = PnormOptions.of(options)
        try:
            deepest = max(parse_splice_indexes(own.splice_indexes))
        except ValueError as error:
            raise KorchError(f"splice_indexes={own.splice_indexes} is not valid: {error}.") from None
        if deepest >= options.num_hidden_layers:
            raise KorchError(
                f"splice_indexes names layer{deepest}, and layers count from 0. "
                f"Leave that one out, or set num_hidden_layers={deepest + 1} or more."
            )
        if own.pnorm_input_dim % own.pnorm_output_dim:
            raise KorchError(
                f"pnorm_input_dim={own.pnorm_input_dim} is not a multiple of "
                f"pnorm_output_dim={own.pnorm_output_dim}. Make it one, such as {5 * own.pnorm_output_dim}."
            )


class Nnet2Options(Section):
    lang: UserPath | None = option(None, "input", "Kaldi's `lang` directory, which names the silence phones.")
    ali: UserPath | None = option(None, "input", "Kaldi's alignments of the training and dev data.")
    graph: UserPath | None = option(
        None, "input", "Kaldi's graph directory, with `HCLG.fst`, to decode with."
    )
    online_ivector_dir: CommaList[UserPath] = option(
        [], "input", "Online i-vectors of all sets, separated by commas."
    )
    guess_feature_kind: bool = option(
        True, "input", "Whether to refuse an `init_model` that seems made for another kind of features."
    )
    norm_vars: bool = option(False, "network", "Whether features are also divided by their deviation.")
    frames_per_eg: int = option(8, "train", "An epoch's pieces come in multiples of this.", ge=1, le=1000)
    shared_labels: int = option(
        2,
        "train",
        "Nearby labels that share work: more are faster, and learn less. Kaldi has 1.",
        ge=1,
        le=1000,
    )
    prior_subset_size: int = option(100_000, "train", "Labels from which the priors are estimated.", ge=1)

    def kaldi_dirs(self) -> tuple[Path, Path]:
        assert self.ali and self.lang
        return self.ali, self.lang


class Nnet2(Objective):
    family, sections = "nnet2", (Nnet2Options,)
    module = "orchestrator.objectives.nnet2.loss:Nnet2Criterion"
    has_words = False
    # Those of Kaldi's train_multisplice_accel2.sh and steps/nnet2/decode.sh.
    defaults = {
        "model": "pnorm",
        "optimizer": "natural",
        "dev_fraction": 0.03,
        "speeds": [1.0],
        "frame_subsampling_factor": 1,
        "num_hidden_layers": 3,
        "num_epochs": 15,
        "num_jobs_initial": 1,
        "initial_effective_lrate": 0.01,
        "final_effective_lrate": 0.001,
        "minibatch_size": 128,
        **dict.fromkeys(["dropout", "weight_decay", "frequency_mask", "time_mask"], 0.0),
        "beam": 15.0,
        "lm_weights": [8.0, 10.0, 12.0, 14.0, 16.0],
        "word_insertion_penalties": [0.0, 0.5],
    }

    def check(self, options: Options) -> None:
        if Nnet2Options.of(options).norm_vars and options.cmvn != "speaker":
            raise KorchError(f"norm_vars uses speakers' statistics, and cmvn={options.cmvn}. Leave one out.")

    def decodes(self, options: Options) -> bool:
        """It needs Kaldi's graph for that."""
        return bool(Nnet2Options.of(options).graph)

    def search(self, options: Options) -> Literal["hmm"]:
        return "hmm"

    def handed_down(self, init_model: Path, experiment: Experiment) -> dict[str, Any]:
        """The model's normalisation; or that which the experiment has been training with since."""
        from orchestrator.recipe.init_model import KALDIS

        if init_model.is_dir() or init_model.suffix == ".safetensors":
            raise KorchError(KALDIS.format(init_model, "ce"))
        theirs, facts = cmvn_of_model(init_model), read_facts(experiment)
        if facts and facts["objective"] == "ce" and facts["num_epochs"] and experiment.models.exists():
            return {name: facts[name] for name in theirs}
        return theirs

    def check_needs(self, options: Options) -> None:
        from orchestrator.corpus.formats import parts_of

        own = Nnet2Options.of(options)
        if not (options.train and own.lang and own.ali):
            raise KorchError(
                f"objective={options.objective} trains on Kaldi's files. Add train=DIR lang=DIR ali=DIR."
            )
        if any(len(parts_of(path)) > 1 for path in (options.train, options.dev) if path):
            raise KorchError("nnet2 takes one directory for a set. Join them with utils/combine_data.sh.")
        if options.test and not own.graph:
            raise KorchError(
                "there is no graph to decode the test data with. Add graph=DIR, which holds HCLG.fst."
            )

    def named_files(self, options: Options, sets: Iterable[str]) -> dict[str, list[Path]]:
        from orchestrator.objectives.nnet2.steps import named_files

        return named_files(options, sets)

    def read_sources(self, options: Options, inputs: "Inputs") -> Sources:
        from orchestrator.objectives.nnet2.inputs import KaldiRecipe

        return KaldiRecipe(options, inputs)

    def steps(self, usual: "list[Step]", options: Options, outline: "Outline") -> "Iterable[Step]":
        from orchestrator.objectives.nnet2.steps import nnet2_steps

        return nnet2_steps(usual, options, outline)

    def complete(self, kept: Experiment, experiment: Experiment, options: Options) -> None:
        from orchestrator.objectives.nnet2.steps import complete_for_kaldi

        if not kept.kaldi_model.exists():
            complete_for_kaldi(kept, experiment, options)

    def estimate_egs(self, run: "Run") -> EgsEstimate:
        from orchestrator.objectives.nnet2.inputs import KaldiRecipe

        assert isinstance(run.sources, KaldiRecipe)
        return run.sources.estimate_egs()

    def plan(self, options: Options, amounts: "Amounts") -> "TrainingPlan":
        from orchestrator.objectives.nnet2.training import plan_nnet2

        return plan_nnet2(options, amounts)

    def combine(
        self, experiment: Experiment, options: Options, late: range, pool: "Pool", features: Description
    ) -> None:
        from orchestrator.objectives.nnet2.training import fitted_sum

        fitted_sum(experiment, options, late, pool)
