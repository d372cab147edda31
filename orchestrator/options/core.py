"""The options that the stages themselves read, and the class that holds a run's."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic.fields import FieldInfo

from orchestrator.corpus.text import Case, Punctuation
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import TRAIN
from orchestrator.options.messages import describe_faults, show
from orchestrator.options.section import (
    CommaList,
    Group,
    Section,
    Stage,
    UserPath,
    as_text,
    defaults_of_parts,
    fields_of_parts,
    option,
    owners_of,
    parts_for,
    unused_by,
)
from orchestrator.registry import FRONT_ENDS, NETWORKS, OBJECTIVES, OPTIMIZERS, REGISTRIES, UNITS


def _as_joined(value: Any) -> Any:
    """`train: [a.csv, b.csv]` is `train=a.csv,b.csv`."""
    return ",".join(map(str, value)) or None if isinstance(value, list) else value


def _as_yes_or_no(value: Any) -> Any:
    """YAML reads a bare `yes` as true, and Kaldi's scripts also take `true`."""
    return {"true": "yes", "false": "no"}.get(str(value).lower(), value)


def _not_true(value: Any) -> Any:
    """`early_stopping: true` would be a patience of 1."""
    if value is True:
        raise ValueError("a number")
    return value


def one_of(names: Mapping[str, object]) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value is not None and value not in names:
            *others, last = map(repr, names)
            raise ValueError(f"{', '.join(others)} or {last}")
        return value

    return BeforeValidator(check)


_Parts = Annotated[UserPath | None, BeforeValidator(_as_joined)]


class SpeechOptions(Section):
    """For the objectives that train on transcripts, and decode with a graph of korch's."""

    units: Annotated[str | None, one_of(UNITS)] = option(
        None,
        "input",
        "`phones`, `characters` or `bpe`. Unset: as `lexicon`, `alphabet` or `vocab_size` implies.",
    )
    case_sensitive: bool = option(
        False, "input", "Whether the lexicon and the LM must have the transcripts' [case](lexicons.md#case)."
    )
    tokenization: Literal["auto", "literal"] = option(
        "auto", "input", "`literal` [takes the text as it stands](lexicons.md#characters-as-units)."
    )
    lm: UserPath | None = option(None, "input", "An ARPA language model.")
    lm_text: CommaList[UserPath] = option(
        [], "input", "Text files to estimate the LM from, besides the transcripts. An `lm` is mixed in."
    )
    lm_order: int | None = option(
        None, "input", "Estimate an n-gram of this order. With `lm_text`, or no LM, it is 3.", ge=1, le=9
    )
    lm_size: int | None = option(
        None,
        "input",
        "The most n-grams that an estimated LM keeps, besides unigrams. Unset: 1.5 million.",
        ge=1,
    )
    init_vocabulary: bool = option(
        True, "input", "Whether `init_model`'s units, lexicon and LM [carry over](models.md#fine-tuning)."
    )
    feature_type: Annotated[str | None, one_of(FRONT_ENDS)] = option(
        None, "features", "The kind of features; by default that of `feature_config`, or else `fbank`."
    )
    speeds: CommaList[Annotated[float, Field(ge=0.5, le=2)]] = option(
        [0.9, 1.0, 1.1], "features", "The speeds at which training audio is used.", min_length=1
    )
    frame_subsampling_factor: int = option(3, "egs", "Input frames for each output frame.", ge=1, le=8)
    search: Literal["beam", "greedy"] = option("beam", "search", "`greedy` needs no language model.")
    open_vocabulary: bool = option(
        True, "search", "Without a lexicon: whether [words outside the LM](decoding.md#new-words) are found."
    )
    graph_size: int = option(
        2_000_000,
        "search",
        "The most n-grams in the graph. A larger LM [rescores](decoding.md#rescoring).",
        ge=1,
    )


class StepOptions(Section):
    """For the objectives whose networks take korch's noise."""

    dropout: float = option(
        0.1, "train", "[Noise](training.md#augmentation) on the hidden units.", ge=0, le=0.5
    )
    frequency_mask: float = option(
        0.2, "train", "SpecAugment: the widest of two bands, as a share of the features.", ge=0, le=0.5
    )
    time_mask: float = option(0.05, "train", "SpecAugment: the share of frames masked.", ge=0, le=0.5)
    perturbation: float = option(
        0.0,
        "train",
        "How far voice, pace and noise [vary](training.md#augmentation) in mel features.",
        ge=0,
        le=4,
    )
    compile: bool = option(False, "running", "Pass the network's layers through `torch.compile`.")


class Options(StepOptions, SpeechOptions):
    """It also holds the options of every part, and `Section.of` gives them their types."""

    model_config = ConfigDict(extra="allow")

    recipe: Annotated[str | None, BeforeValidator(as_text)] = option(
        None, "input", "A folder of `recipes/`. It is `digits` unless `train` is given."
    )
    corpus: UserPath | None = option(None, "input", "The folder that holds the recipe's corpus.")
    exp: UserPath = option(Path("exp/default"), "input", "The experiment; with a recipe, `exp/<recipe>`.")
    train: _Parts = option(None, "input", "The [data](data.md) to train on: a directory or a list.")
    dev: _Parts = option(None, "input", "The data on which weights are chosen.")
    test: CommaList[UserPath] = option([], "input", "The sets to decode, separated by commas.")
    text_case: Case = option("keep", "input", "The case that all transcripts are put in.")
    punctuation: Punctuation = option("keep", "input", "What becomes of the transcripts' punctuation.")
    init_model: UserPath | None = option(
        None,
        "input",
        "An experiment or export to [fine-tune](models.md#fine-tuning), or an nnet2 `final.mdl`.",
    )
    egs_dir: UserPath | None = option(None, "input", "Another experiment, whose features and egs are used.")
    dev_fraction: float = option(
        0.1, "data", "The share of training speech that is held out when there is no `dev`.", gt=0, lt=1
    )
    feature_config: UserPath | None = option(
        None, "input", "A Kaldi feature config; by default `conf/<feature_type>.conf`."
    )

    objective: Annotated[str, one_of(OBJECTIVES)] = option(
        OBJECTIVES.default,
        "network",
        "What training maximises. `lfmmi` is chain training from a flat start. `ce` and `nnet3` are Kaldi's.",
    )
    model: str = option(
        NETWORKS.default, "network", "The [network](models.md): a name, or `package.module:Class`."
    )
    num_hidden_layers: int = option(5, "network", "The number of hidden layers.", ge=1, le=100)
    cmvn: Literal["speaker", "utterance", "sliding", "none"] = option(
        "speaker",
        "network",
        "Whose mean is subtracted from the features. `sliding` takes that of the 600 frames around a frame.",
    )
    optimizer: Annotated[str, one_of(OPTIMIZERS)] = option(
        OPTIMIZERS.default, "network", "The optimiser inside a job. `natural` is SGD with natural gradient."
    )

    num_epochs: Annotated[int | float, BeforeValidator(_not_true)] = option(
        10, "train", "Passes over the training data, at all its speeds. 0 takes `init_model` as it is.", ge=0
    )
    num_jobs_initial: int = option(2, "train", "Jobs in the first iteration.", ge=1)
    num_jobs_final: int = option(8, "train", "Jobs that the ramp rises to.", ge=1)
    num_jobs_step: int = option(1, "train", "The number of jobs is rounded to a multiple of this.", ge=1)
    initial_effective_lrate: float = option(
        0.002, "train", "The first learning rate, before it is multiplied by the number of jobs.", gt=0
    )
    final_effective_lrate: float = option(0.0001, "train", "The last one.", gt=0)
    lrate_decay: Literal["exponential", "linear"] = option(
        "exponential", "train", "How the rate falls. With `linear`, it first holds for 30% of the data."
    )
    samples_per_iter: int = option(400_000, "train", "Frames for each job of an iteration.", ge=1)
    minibatch_size: int = option(
        16, "train", "Utterances of average length in a minibatch; with `ce`, labels.", ge=1
    )
    max_models_combine: int = option(20, "train", "The most late models that are combined.", ge=1)
    early_stopping: int = option(
        0, "train", "Stop after this many iterations without a better dev WER. 0 is off.", ge=0
    )
    seed: int = option(0, "train", "Seeds the first weights, the shuffling and the noise.", ge=0, lt=2**32)

    beam: float = option(16.0, "search", "The search beam.", gt=0)
    max_active: int = option(7000, "search", "The most paths that the search keeps in a frame.", ge=2)
    lm_weights: CommaList[Annotated[float, Field(gt=0)]] = option(
        [0.4, 0.7, 1.0, 1.3, 1.6], "sweep", "LM weights to try on the dev set.", min_length=1
    )
    word_insertion_penalties: CommaList[float] = option(
        [-2.0, -1.0, 0.0, 1.0], "sweep", "Costs of a word to try on the dev set.", min_length=1
    )

    stage: Stage | int | None = option(None, "running", "Redo from this stage or iteration.")
    exit_stage: Stage | int | None = option(None, "running", "Stop before this stage or iteration.")
    use_gpu: Annotated[Literal["yes", "no", "wait", "optional"] | None, BeforeValidator(_as_yes_or_no)] = (
        option(None, "running", "As Kaldi's. Unset: GPUs where there are any, else CPU cores.")
    )
    jobs_per_gpu: Annotated[int, Field(ge=1, le=64)] | Literal["auto"] = option(
        1, "running", "Jobs that share a GPU. `auto` measures whether that pays."
    )
    num_readers: int = option(1, "running", "Threads that read a job's examples ahead of it.", ge=1, le=64)
    precision: Literal["auto", "fp32", "tf32", "bf16", "fp16"] = option(
        "auto", "running", "For iterations still to run. `auto` picks once, and keeps to its pick."
    )
    fast_paths: bool = option(
        True, "running", "On a GPU, use [Triton and CUDA graphs](training.md#the-step-on-a-gpu)."
    )
    preserve_model_interval: int = option(100, "running", "Clean-up keeps every such model.", ge=1)
    num_blocks: int | None = option(
        None, "running", "Snakemake jobs that share the iterations. Unset: by the data's size.", ge=1, le=100
    )
    wer_every: int = option(5, "running", "The fewest iterations between dev measurements. 0 is off.", ge=0)
    wer_utterances: int = option(1000, "running", "The most utterances in a dev measurement.", ge=1)
    nj: int | None = option(
        None,
        "running",
        "Jobs that share a set's search. Unset: by its duration and the cores.",
        ge=1,
        le=1000,
    )
    hang_timeout: float = option(600.0, "running", "Seconds until a silent worker is replaced.", gt=0)

    @property
    def decodes(self) -> bool:
        return OBJECTIVES[self.objective].decodes(self)

    @property
    def estimated_order(self) -> int:
        return self.lm_order or 3

    @property
    def lm_texts(self) -> list[Path]:
        """Those that the search uses."""
        return [] if self.search == "greedy" else self.lm_text

    def speeds_of(self, name: str) -> list[float]:
        return self.speeds if name == TRAIN else [1.0]

    def unused(self) -> set[str]:
        return unused_by(**self.choices())

    def default_values(self) -> dict[str, Any]:
        """With this choice of parts."""
        declared = {name: field.default for name, field in option_fields(self.objective).items()}
        return declared | defaults_of_parts(self.choices())

    def choices(self) -> dict[str, Any]:
        return {registry.option: getattr(self, registry.option) for registry in REGISTRIES}

    @model_validator(mode="before")
    @classmethod
    def _read_all(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        objective = values["objective"] if values.get("objective") in OBJECTIVES else OBJECTIVES.default
        return vars(_schema(objective)(**{**defaults_of_parts(values), **values}))

    @model_validator(mode="after")
    def _check_parts(self) -> Self:
        parts = {
            kind: part for kind, name, part in parts_for(**self.choices()) if name == getattr(self, kind)
        }
        defaults = self.default_values()
        for name in sorted(self.unused()):
            if getattr(self, name) != (default := defaults[name]):
                self._refuse_unused(name, default, parts)
        for kind, choice in self.choices().items():
            if choice is None:
                continue
            if kind not in parts:
                names = [name for other, name, _ in parts_for(self.objective) if other == kind]
                names.sort(key=lambda name: name != default_of(kind, self.objective))
                known = any(choice in registry for registry in REGISTRIES if registry.option == kind)
                problem = f"does not go with objective={self.objective}" if known else "is unknown"
                is_on_hub = kind == NETWORKS.option and re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.py)", choice)
                advice = f"hf:{choice}, if it is on the hub" if is_on_hub else " or ".join(names)
                raise KorchError(f"{kind}={choice} {problem}. Set {kind} to {advice}.")
            parts[kind].check(self)
        return self

    def _refuse_unused(self, name: str, default: Any, parts: Mapping[str, object]) -> None:
        given = f"{name}={show(getattr(self, name))} has no meaning with"
        if not (owners := owners_of(name, self.objective)):
            other = next(objective for objective in OBJECTIVES if owners_of(name, objective))
            raise KorchError(f"{given} objective={self.objective}. Leave it out, or set objective={other}.")
        kind, owner = owners[0]
        # Where the choice itself is at fault, that is told instead.
        if kind in parts:
            # A recipe may have set it, and then it cannot be left out.
            advice = "Leave it out" if default is None else f"Set it to {show(default)}"
            raise KorchError(f"{given} {kind}={getattr(self, kind)}. {advice}, or set {kind}={owner}.")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if not self.num_epochs and not self.init_model:
            raise KorchError(
                "num_epochs=0 is not valid: it should be greater than or equal to 1. "
                "Only an init_model can be decoded without training."
            )
        for one, other in (("lexicon", "alphabet"), ("lexicon", "vocab_size"), ("lm", "lm_order")):
            if getattr(self, one) and getattr(self, other) and not (one == "lm" and self.lm_text):
                raise KorchError(f"{other}= takes the place of {one}=. Leave one of them out.")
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


@cache
def option_fields(objective: str = OBJECTIVES.default) -> dict[str, FieldInfo]:
    """All options, by their group. Where families declare one name differently, as this objective's does."""
    own = {name: field for *_, part in parts_for(objective) for name, field in part.fields().items()}
    # The annotations put the options of every run first.
    fields = Options.__annotations__ | Options.model_fields | fields_of_parts() | own
    return dict(sorted(fields.items(), key=lambda item: get_args(Group).index(group_of(item[1]))))


@cache
def _schema(objective: str) -> type[BaseModel]:
    fields: dict[str, Any] = {
        name: (
            Annotated[field.annotation, BeforeValidator(_not_true)]
            if field.annotation in (int, float)
            else field.annotation,
            field,
        )
        for name, field in option_fields(objective).items()
    }
    return create_model("Options", __config__=ConfigDict(extra="forbid", allow_inf_nan=False), **fields)


def group_of(field: FieldInfo) -> str:
    assert isinstance(field.json_schema_extra, dict), "declare an option with `option`"
    return str(field.json_schema_extra["group"])


def default_of(name: str, objective: str) -> Any:
    return OBJECTIVES[objective].defaults.get(name, option_fields(objective)[name].default)


def names_in(*groups: Group) -> list[str]:
    return [name for name, field in option_fields().items() if group_of(field) in groups]


def check_options(values: Mapping[str, Any], files: Mapping[str, Path] | None = None) -> Options:
    """`files` says which options were read from a file, so that an error can name it."""
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        raise KorchError(describe_faults(error, option_fields(), files or {})) from None
