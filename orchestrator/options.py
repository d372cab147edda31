"""Every option, once: its type, default, meaning, and the first stage that it changes."""

import difflib
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from orchestrator.corpus.text import Case, Punctuation
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import TRAIN
from orchestrator.networks.user.source import is_user_module, meant_module
from orchestrator.objectives.nnet2.splicing import parse_splice_indexes

Stage = Literal["data", "features", "egs", "train", "combine", "decode", "score", "report"]
STAGES: tuple[Stage, ...] = get_args(Stage)

Group = Literal["input", "data", "features", "egs", "network", "train", "search", "sweep", "running"]
"""What an option changes. An `input` counts by its content, and `running` changes no result."""


def _option(default: Any, group: Group, description: str, **limits: Any) -> Any:
    return Field(default, description=description, json_schema_extra={"group": group}, **limits)


def _as_text(value: Any) -> Any:
    """Snakemake and YAML turn `exp=7` into a number, and YAML makes a date of `exp: 2024-01-15`."""
    return str(value) if isinstance(value, int | float | date) and not isinstance(value, bool) else value


def _as_home_path(value: Any) -> Any:
    value = _as_text(value)
    return Path(value).expanduser() if isinstance(value, str) and value.startswith("~/") else value


def _as_joined(value: Any) -> Any:
    """`train: [a.csv, b.csv]` is `train=a.csv,b.csv`."""
    return ",".join(map(str, value)) or None if isinstance(value, list) else value


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _as_yes_or_no(value: Any) -> Any:
    """YAML reads a bare `yes` as true, and Kaldi's scripts also take `true`."""
    return {"true": "yes", "false": "no"}.get(str(value).lower(), value)


_Item = TypeVar("_Item")
_List = Annotated[list[_Item], BeforeValidator(_as_list)]
_Path = Annotated[Path, BeforeValidator(_as_home_path)]
_Parts = Annotated[_Path | None, BeforeValidator(_as_joined)]


OBJECTIVE_DEFAULTS: dict[str, dict[str, Any]] = {
    "ctc": {},
    "lfmmi": {"model": "tdnnf"},
    # Those of Kaldi's train_multisplice_accel2.sh and steps/nnet2/decode.sh.
    "ce": {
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
    },
}
_OWN_OPTIONS = {
    "ctc": "lexicon alphabet lm lm_order search feature_type speeds frame_subsampling_factor "
    "hidden_dim bottleneck_dim dropout weight_decay frequency_mask time_mask stress_marks "
    "unknown_words case_sensitive train_pronunciations conv_channels newton_schulz_steps compile",
    "ce": "lang ali graph online_ivector_dir norm_vars splice_indexes pnorm_input_dim "
    "pnorm_output_dim bias_stddev presoftmax_prior_scale_power lda_dim within_class_factor add_layers_period "
    "mix_up frames_per_eg shared_labels max_change_per_sample alpha num_samples_history update_period "
    "precondition_rank_in precondition_rank_out prior_subset_size",
}
# LF-MMI trains on all of a word's pronunciations.
_OWN_OPTIONS["lfmmi"] = _OWN_OPTIONS["ctc"].replace("train_pronunciations", "") + (
    " phone_context min_biphone_count phone_lm_order num_extra_lm_states "
    "leaky_hmm_coefficient l2_regularize xent_regularize xent_score_weight"
)
MODELS_WITH = {"conv_channels": ("tdnn", "tdnnf"), "bottleneck_dim": ("tdnnf",)}
"""The options that only some of an objective's networks have."""
_CHOICES = {
    "ctc": {"model": ["tdnn", "tdnnf", "deepspeech"], "optimizer": ["muon", "adam"]},
    "lfmmi": {"model": ["tdnnf", "tdnn", "deepspeech"], "optimizer": ["muon", "adam"], "search": ["beam"]},
    "ce": {"model": ["pnorm"], "optimizer": ["natural", "sgd"]},
}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    recipe: Annotated[str | None, BeforeValidator(_as_text)] = _option(
        None, "input", "A folder of `recipes/`. It is `digits` unless `train` is given."
    )
    corpus: _Path | None = _option(None, "input", "The folder that holds the recipe's corpus.")
    exp: _Path = _option(Path("exp/default"), "input", "The experiment; with a recipe, `exp/<recipe>`.")
    train: _Parts = _option(None, "input", "The [data](data.md) to train on: a directory or a list.")
    dev: _Parts = _option(None, "input", "The data on which weights are chosen.")
    test: _List[_Path] = _option([], "input", "The sets to decode, separated by commas.")
    text_case: Case = _option("keep", "input", "The case that all transcripts are put in.")
    punctuation: Punctuation = _option("keep", "input", "What becomes of the transcripts' punctuation.")
    lexicon: _Path | None = _option(None, "input", "Pronunciations, in Kaldi's or CMU's format.")
    stress_marks: Literal["keep", "remove"] = _option(
        "keep", "input", "What becomes of the 0, 1 or 2 that ends a vowel of the lexicon, as in CMU's `AH0`."
    )
    unknown_words: Literal["guess", "leave_out"] = _option(
        "guess",
        "input",
        "Whether a word that the lexicon lacks is [guessed](decoding.md#words-that-the-lexicon-lacks).",
    )
    case_sensitive: bool = _option(
        False, "input", "Whether the lexicon and the LM must have the transcripts' [case](decoding.md#case)."
    )
    alphabet: _Path | None = _option(
        None, "input", "Characters to use as units. With no lexicon either, those of the training text."
    )
    lm: _Path | None = _option(None, "input", "An ARPA language model.")
    lm_order: int | None = _option(
        None,
        "input",
        "Estimate an n-gram of this order from the training text. With no LM, it is 3.",
        ge=1,
        le=9,
    )
    lang: _Path | None = _option(None, "input", "Kaldi's `lang` directory, which names the silence phones.")
    ali: _Path | None = _option(None, "input", "Kaldi's alignments of the training and dev data.")
    graph: _Path | None = _option(None, "input", "Kaldi's graph directory, with `HCLG.fst`, to decode with.")
    online_ivector_dir: _List[_Path] = _option(
        [], "input", "Online i-vectors of all sets, separated by commas."
    )
    init_model: _Path | None = _option(
        None,
        "input",
        "An experiment or export to [fine-tune](models.md#fine-tuning), or an nnet2 `final.mdl`.",
    )
    egs_dir: _Path | None = _option(None, "input", "Another experiment, whose features and egs are used.")
    dev_fraction: float = _option(
        0.1, "data", "The share of training speech that is held out when there is no `dev`.", gt=0, lt=1
    )

    feature_type: Literal["fbank", "mfcc"] | None = _option(
        None, "features", "The kind of features; by default that of `feature_config`, or else `fbank`."
    )
    feature_config: _Path | None = _option(
        None, "input", "A Kaldi feature config; by default `conf/<feature_type>.conf`."
    )
    speeds: _List[Annotated[float, Field(ge=0.5, le=2)]] = _option(
        [0.9, 1.0, 1.1], "features", "The speeds at which training audio is used.", min_length=1
    )
    train_pronunciations: _List[Annotated[str, Field(pattern=r"\S\s+\S")]] = _option(
        [], "egs", "Entries of the lexicon, such as `A EY`, to train on in place of a word's first."
    )
    frame_subsampling_factor: int = _option(3, "egs", "Input frames for each output frame.", ge=1, le=8)
    phone_context: Literal["monophone", "biphone"] = _option(
        "biphone", "egs", "LF-MMI: whether a unit depends on the phone before it."
    )
    min_biphone_count: int = _option(100, "egs", "LF-MMI: a rarer biphone shares its phone's unit.", ge=1)
    phone_lm_order: int = _option(4, "egs", "LF-MMI: the order of the denominator's n-gram.", ge=2, le=4)
    num_extra_lm_states: int = _option(2000, "egs", "LF-MMI: its most histories of three phones.", ge=0)

    objective: Literal["ctc", "ce", "lfmmi"] = _option(
        "ctc", "network", "What training maximises. `ce` is Kaldi's nnet2 training, and `lfmmi` its chain."
    )
    model: str = _option("tdnn", "network", "The [network](models.md): a name, or `package.module:Class`.")
    hidden_dim: int = _option(256, "network", "The width of a hidden layer.", ge=1, le=16384)
    conv_channels: int = _option(
        0,
        "network",
        "Filters that a TDNN slides along the frequencies. Fitted: 32 for `fbank`.",
        ge=0,
        le=1024,
    )
    bottleneck_dim: int = _option(64, "network", "The width between a `tdnnf` layer's factors.", ge=1)
    xent_score_weight: float = _option(
        0.0, "network", "LF-MMI: how much of the cross-entropy output is added to the decoder's scores.", ge=0
    )
    num_hidden_layers: int = _option(5, "network", "The number of hidden layers.", ge=1, le=100)
    cmvn: Literal["speaker", "utterance", "none"] = _option(
        "speaker", "network", "Whose mean is subtracted from the features."
    )
    norm_vars: bool = _option(False, "network", "Whether features are also divided by their deviation.")
    optimizer: Literal["muon", "adam", "natural", "sgd"] = _option(
        "muon", "network", "The optimiser inside a job. `natural` is SGD with natural gradient."
    )
    splice_indexes: str = _option(
        "layer0/-4:-3:-2:-1:0:1:2:3:4 layer2/-5:-1:3", "network", "The frames that each hidden layer reads."
    )
    pnorm_input_dim: int = _option(3000, "network", "A layer's width before its p-norm.", ge=1, le=65536)
    pnorm_output_dim: int = _option(300, "network", "And after it. Equal widths mean ReLU.", ge=1, le=16384)
    bias_stddev: float = _option(0.5, "network", "The deviation of a new layer's biases.", ge=0)
    presoftmax_prior_scale_power: float = _option(
        -0.25, "network", "Logits are scaled by this power of the priors.", ge=-2, le=2
    )
    lda_dim: int | None = _option(None, "network", "The LDA's outputs. Unset: as many as its inputs.", ge=1)
    within_class_factor: float = _option(
        0.0001, "network", "The variance that the LDA leaves in a direction that says nothing.", ge=0
    )
    add_layers_period: int = _option(2, "network", "Iterations between new hidden layers.", ge=1)
    mix_up: int = _option(0, "network", "Softmax units from half of the data on. 0 is off.", ge=0, le=10**6)

    num_epochs: int = _option(
        10, "train", "Passes over the training data, at all its speeds. 0 takes `init_model` as it is.", ge=0
    )
    num_jobs_initial: int = _option(2, "train", "Jobs in the first iteration.", ge=1)
    num_jobs_final: int = _option(8, "train", "Jobs that the ramp rises to.", ge=1)
    num_jobs_step: int = _option(1, "train", "The number of jobs is rounded to a multiple of this.", ge=1)
    initial_effective_lrate: float = _option(
        0.002, "train", "The first learning rate, before it is multiplied by the number of jobs.", gt=0
    )
    final_effective_lrate: float = _option(0.0001, "train", "The last one.", gt=0)
    samples_per_iter: int = _option(400_000, "train", "Frames for each job of an iteration.", ge=1)
    minibatch_size: int = _option(
        16, "train", "Utterances of average length in a minibatch; with `ce`, labels.", ge=1
    )
    frames_per_eg: int = _option(8, "train", "An epoch's pieces come in multiples of this.", ge=1, le=1000)
    shared_labels: int = _option(
        2,
        "train",
        "Nearby labels that share work: more are faster, and learn less. Kaldi has 1.",
        ge=1,
        le=1000,
    )
    max_change_per_sample: float = _option(0.075, "train", "Caps a layer's change. 0 is off.", ge=0)
    alpha: float = _option(4.0, "train", "Natural gradient: the smoothing of its estimate.", gt=0)
    num_samples_history: float = _option(2000.0, "train", "Natural gradient: its memory, in samples.", gt=0)
    update_period: int = _option(4, "train", "Natural gradient: minibatches between estimates.", ge=1)
    precondition_rank_in: int = _option(20, "train", "Natural gradient: the rank for inputs.", ge=1)
    precondition_rank_out: int = _option(80, "train", "Natural gradient: the rank for derivatives.", ge=1)
    prior_subset_size: int = _option(100_000, "train", "Labels from which the priors are estimated.", ge=1)
    dropout: float = _option(0.1, "train", "Units are scaled at random by 1 ± twice this.", ge=0, le=0.5)
    weight_decay: float = _option(0.1, "train", "Decay of weight matrices, per unit of rate.", ge=0)
    newton_schulz_steps: int = _option(3, "train", "Muon: how closely it orthogonalises.", ge=1, le=10)
    frequency_mask: float = _option(
        0.2, "train", "SpecAugment: the widest of two bands, as a share of the features.", ge=0, le=0.5
    )
    time_mask: float = _option(0.05, "train", "SpecAugment: the share of frames masked.", ge=0, le=0.5)
    leaky_hmm_coefficient: float = _option(
        0.1, "train", "LF-MMI: the weight of a jump to any state of the denominator.", ge=1e-8, le=1
    )
    l2_regularize: float = _option(5e-5, "train", "LF-MMI: the penalty on its squared outputs.", ge=0)
    xent_regularize: float = _option(0.1, "train", "LF-MMI: the weight of the cross-entropy output.", ge=0)
    max_models_combine: int = _option(20, "train", "The most late models that are combined.", ge=1)
    early_stopping: int = _option(
        0, "train", "Stop after this many iterations without a better dev WER. 0 is off.", ge=0
    )
    seed: int = _option(0, "train", "Seeds the first weights, the shuffling and the noise.", ge=0, lt=2**32)

    search: Literal["beam", "greedy"] = _option("beam", "search", "`greedy` needs no language model.")
    beam: float = _option(16.0, "search", "The search beam.", gt=0)
    max_active: int = _option(7000, "search", "The most states that the search keeps in a frame.", ge=2)
    lm_weights: _List[Annotated[float, Field(gt=0)]] = _option(
        [0.4, 0.7, 1.0, 1.3, 1.6], "sweep", "LM weights to try on the dev set.", min_length=1
    )
    word_insertion_penalties: _List[float] = _option(
        [-2.0, -1.0, 0.0, 1.0], "sweep", "Costs of a word to try on the dev set.", min_length=1
    )

    stage: Stage | int | None = _option(None, "running", "Redo from this stage or iteration.")
    exit_stage: Stage | int | None = _option(None, "running", "Stop before this stage or iteration.")
    use_gpu: Annotated[Literal["yes", "no", "wait", "optional"] | None, BeforeValidator(_as_yes_or_no)] = (
        _option(None, "running", "As Kaldi's. Unset: GPUs where there are any, else CPU cores.")
    )
    jobs_per_gpu: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = _option(
        1, "running", "Jobs that share a GPU. `auto` measures whether that pays."
    )
    num_readers: int = _option(1, "running", "Threads that read a job's examples ahead of it.", ge=1, le=64)
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = _option(
        "auto", "running", "For iterations still to run. `auto` picks once, and keeps to its pick."
    )
    fast_paths: bool = _option(
        True, "running", "On a GPU, use [Triton and CUDA graphs](training.md#the-step-on-a-gpu)."
    )
    compile: bool = _option(False, "running", "Pass the network's layers through `torch.compile`.")
    preserve_model_interval: int = _option(100, "running", "Clean-up keeps every such model.", ge=1)
    num_blocks: int | None = _option(
        None, "running", "Snakemake jobs that share the iterations. Unset: by the data's size.", ge=1, le=100
    )
    wer_every: int = _option(5, "running", "The fewest iterations between dev measurements. 0 is off.", ge=0)
    wer_utterances: int = _option(1000, "running", "The most utterances in a dev measurement.", ge=1)
    nj: int | None = _option(
        None,
        "running",
        "Jobs that share a set's search. Unset: by its duration and the cores.",
        ge=1,
        le=1000,
    )
    hang_timeout: float = _option(600.0, "running", "Seconds until a silent worker is replaced.", gt=0)

    @property
    def decodes(self) -> bool:
        """A run on Kaldi's alignments needs Kaldi's graph for that."""
        return bool(self.graph or not self.ali)

    @property
    def estimated_order(self) -> int:
        return self.lm_order or 3

    def speeds_of(self, name: str) -> list[float]:
        return self.speeds if name == TRAIN else [1.0]

    def unused(self) -> set[str]:
        return unused_by(self.objective, self.model)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_true_as_number(cls, value: Any, field: ValidationInfo) -> Any:
        """`early_stopping: true` would be a patience of 1."""
        if value is True and cls.model_fields[str(field.field_name)].annotation in (int, float):
            raise ValueError("a number")
        return value

    @model_validator(mode="before")
    @classmethod
    def _add_objective_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {**OBJECTIVE_DEFAULTS.get(str(values.get("objective")), {}), **values}

    @model_validator(mode="after")
    def _check_against_objective(self) -> Self:
        for name in sorted(self.unused()):
            value, default = getattr(self, name), default_of(name, self.objective)
            if value == default:
                continue
            if self.objective in (owners := objectives_with(name)):
                # A recipe may have set it, and then it cannot be left out.
                raise KorchError(
                    f"{name}={value} has no meaning with model={self.model}. "
                    f"Set it to {default}, or set model={MODELS_WITH[name][0]}."
                )
            raise KorchError(
                f"{name}={show(value)} has no meaning with objective={self.objective}. "
                f"Leave it out, or set objective={owners[0]}."
            )
        for name, choices in _CHOICES[self.objective].items():
            if name == "model" and self.objective != "ce":
                if meant := meant_module(self.model):
                    raise KorchError(f"model={self.model} is not module:Class. Write model={meant}.")
                choices = [*choices, self.model if is_user_module(self.model) else "package.module:Class"]
            if getattr(self, name) not in choices:
                raise KorchError(
                    f"{name}={getattr(self, name)} does not go with objective={self.objective}. "
                    f"Set {name} to {' or '.join(choices)}."
                )
        return self

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if "splice_indexes" in self.unused():
            return self
        try:
            deepest = max(parse_splice_indexes(self.splice_indexes))
        except ValueError as error:
            raise KorchError(f"splice_indexes={self.splice_indexes} is not valid: {error}.") from None
        if deepest >= self.num_hidden_layers:
            raise KorchError(
                f"splice_indexes names layer{deepest}, and layers count from 0. "
                f"Leave that one out, or set num_hidden_layers={deepest + 1} or more."
            )
        if self.pnorm_input_dim % self.pnorm_output_dim:
            raise KorchError(
                f"pnorm_input_dim={self.pnorm_input_dim} is not a multiple of "
                f"pnorm_output_dim={self.pnorm_output_dim}. Make it one, such as {5 * self.pnorm_output_dim}."
            )
        if self.norm_vars and self.cmvn != "speaker":
            raise KorchError(f"norm_vars uses speakers' statistics, and cmvn={self.cmvn}. Leave one out.")
        return self

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.num_epochs and not self.init_model:
            raise KorchError(
                "num_epochs=0 is not valid: it should be greater than or equal to 1. "
                "Only an init_model can be decoded without training."
            )
        for one, other in (("lexicon", "alphabet"), ("lm", "lm_order")):
            if getattr(self, one) and getattr(self, other):
                raise KorchError(f"{other}= takes the place of {one}=. Leave one of them out.")
        if "bottleneck_dim" not in self.unused() and self.bottleneck_dim > 2 * self.hidden_dim:
            raise KorchError(
                f"bottleneck_dim={self.bottleneck_dim} is wider than the two frames of "
                f"hidden_dim={self.hidden_dim} that go into it. Set it to about {-(-self.hidden_dim // 4)}."
            )
        if self.xent_score_weight and not self.xent_regularize:
            raise KorchError(
                "xent_score_weight decodes with an output that xent_regularize=0 leaves untrained. "
                "Set both to 0, or neither."
            )
        if self.early_stopping and not self.wer_every:
            raise KorchError(
                "early_stopping watches the dev WER, which wer_every=0 turns off. Drop one of them."
            )
        if self.num_jobs_initial > self.num_jobs_final:
            raise KorchError(
                f"num_jobs_initial={self.num_jobs_initial} is above num_jobs_final={self.num_jobs_final}, "
                f"and the ramp only rises. Set num_jobs_initial={self.num_jobs_final} or less, "
                f"or num_jobs_final={self.num_jobs_initial} or more."
            )
        if len(set(self.speeds)) < len(self.speeds):
            raise KorchError(f"speeds={show(self.speeds)} repeats a speed. List each one once.")
        return self


def unused_by(objective: str, model: str) -> set[str]:
    """The options that belong to other objectives, or to other networks."""
    owned = {name for names in _OWN_OPTIONS.values() for name in names.split()}
    lacking = {name for name, models in MODELS_WITH.items() if model not in models}
    return owned.difference(_OWN_OPTIONS.get(objective, "").split()) | lacking


def objectives_with(name: str) -> list[str]:
    """Empty for an option that all have."""
    return [objective for objective, names in _OWN_OPTIONS.items() if name in names.split()]


def default_of(name: str, objective: str) -> Any:
    return OBJECTIVE_DEFAULTS[objective].get(name, Options.model_fields[name].default)


def names_in(*groups: Group) -> list[str]:
    marks = [{"group": group} for group in groups]
    return [name for name, field in Options.model_fields.items() if field.json_schema_extra in marks]


def show(value: Any) -> str:
    """A value as it is typed after `--config`."""
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def check_options(values: Mapping[str, Any], files: Mapping[str, Path] | None = None) -> Options:
    """`files` says which options were read from a file, so that an error can name it."""
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        faults: dict[str, list[ErrorDetails]] = {}
        for details in error.errors():
            faults.setdefault(str(details["loc"][0]), []).append(details)
        places = {name: f"{path}: " for name, path in (files or {}).items()}
        lines = (places.get(name, "") + _describe(name, details) for name, details in faults.items())
        raise KorchError("\n".join(lines)) from None


def _describe(name: str, faults: list[ErrorDetails]) -> str:
    if name not in Options.model_fields:
        nearest = difflib.get_close_matches(name.replace("-", "_").lower(), Options.model_fields, 1, 0.5)
        advice = f"Did you mean {nearest[0]}?" if nearest else "docs/options.md lists the options."
        return f"there is no option {name!r}. {advice}"
    # A union fails once for each of its members.
    expected = ", or ".join(dict.fromkeys(_expectation(fault) for fault in faults))
    if (value := faults[0]["input"]) is None:
        return f"{name} has no value: it should be {expected}."
    return f"{name}={show(value)} is not valid: it should be {expected}."


def _expectation(fault: ErrorDetails) -> str:
    if fault["type"] == "path_type":
        return "a path"
    if fault["type"] == "string_pattern_mismatch":
        return "a word and its phones"
    if fault["type"] in ("bool_parsing", "bool_type"):
        return "true or false"
    if fault["type"] == "too_short":
        return "one value or more"
    if fault["type"] == "value_error":
        return str(fault["ctx"]["error"])
    return fault["msg"].removeprefix("Input should be ").split(", unable")[0].split(", got")[0]
