"""`init_model=`: where it is, and what it settles for the new run."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.decode.kept_words import KeptWords
from orchestrator.errors import DamagedFileError, InputError, KorchError
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig
from orchestrator.networks.user.source import is_user_module
from orchestrator.options import Options, names_in, show, unused_by
from orchestrator.registry import OBJECTIVES

EXPORTED_NETWORK = "model.safetensors"

KALDIS = "init_model={}: Kaldi's training goes on from a final.mdl. Give that file, with objective={}."
_FOREIGN = "init_model={} is not one of korch's models. Give an experiment, an export or a checkpoint"


def network_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for candidate in (Experiment(path).final, path / EXPORTED_NETWORK):
        if candidate.exists():
            return candidate
    raise InputError(
        path,
        None,
        "it holds no final model. Give a finished experiment, an export, or a .safetensors checkpoint.",
    )


def words_of_model(path: Path) -> KeptWords:
    """Of an experiment or an export, or of the one that a checkpoint is in."""
    folder = path if path.is_dir() else path.parent
    if folder == Experiment(folder.parent).models and not path.is_dir():
        folder = folder.parent
    return KeptWords(Experiment(folder).graph)


def carried_lm(options: Options, given: Path | None) -> KeptWords | None:
    """The first model's words, if its language model is joined with that of the training text."""
    if not (options.init_model and options.init_vocabulary):
        return None
    if given or not OBJECTIVES[options.objective].has_words or options.lm_order or options.search == "greedy":
        return None
    return first if (first := words_of_model(options.init_model)).lm else None


def read_init_model(path: Path, chosen: Mapping[str, Any]) -> "InitModel | None":
    """None where the `chosen` objective has a format of its own, and reads the file itself."""
    if (objective := chosen.get("objective", "")) in OBJECTIVES and not OBJECTIVES[objective].has_words:
        return None
    source = InitModel.read(path)
    if not OBJECTIVES[source.description["objective"]].has_words:
        raise KorchError(KALDIS.format(path, source.description["objective"]))
    if is_user_module(model := source.description["model"]) and "model" not in chosen:
        raise KorchError(
            f"init_model={path} is made of the Python class {model}, which korch imports only if asked. "
            f"If you trust that code, add model={model}."
        )
    return source


@dataclass(frozen=True)
class InitModel:
    path: Path
    description: dict[str, Any]
    features: FeatureConfig | None
    """A checkpoint does not tell, nor does a model that was trained on ready-made features."""
    checksum: str

    @staticmethod
    def read(path: Path) -> "InitModel":
        # Imported late, since it needs numpy.
        from orchestrator.experiment.model_file import read_model

        if not path.exists():
            raise InputError(path, None, "no such file or directory. Correct init_model.")
        if not (path.is_dir() or path.suffix == ".safetensors"):
            raise KorchError(f"{_FOREIGN.format(path)}; an nnet2 final.mdl goes with objective=ce.")
        try:
            model = read_model(network_file(path))
        except DamagedFileError as error:
            raise KorchError(f"{_FOREIGN.format(path)}. If it is one, {error}.") from None
        if "network" not in model.fields:
            raise KorchError(f"{_FOREIGN.format(path)}.")
        features = model.fields.get("features")
        return InitModel(
            path, model.fields["network"], FeatureConfig(**features) if features else None, model.checksum
        )

    def with_outputs(self) -> dict[str, Any]:
        """The description. The first release did not say there what LF-MMI's outputs stand for."""
        kept = words_of_model(self.path)
        if "num_pdfs" not in self.description or "biphones" in self.description or not kept.lm:
            return self.description
        return self.description | {"biphones": kept.old().biphones(self.description["units"])}

    def inherited(self) -> dict[str, Any]:
        """What a new model's description takes from it. An export stands in for its encoder's source."""
        if not (encoder := self.description.get("encoder")):
            return {}
        own = {"place": str(network_file(self.path).absolute())} if "holds_frozen" in self.description else {}
        return {"encoder": encoder | own}

    def handed_down(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The options that the model settles, unless they are `chosen`."""
        objective, model = (str(chosen.get(name, self.description[name])) for name in ("objective", "model"))
        settled = {"objective": objective, **self._shape(objective, model)}
        return {name: value for name, value in settled.items() if name not in chosen}

    def check_options(self, options: Options) -> None:
        shape = self._shape(options.objective, options.model)
        differing = [
            f"{name}={show(value)}" for name, value in shape.items() if getattr(options, name) != value
        ]
        if differing:
            raise KorchError(
                f"init_model={self.path} has {' '.join(differing)}, and its weights fit nothing else. "
                "Set the same, or leave those options out of the command and the recipe."
            )
        if not options.num_epochs and not (
            self.description["objective"] == options.objective
            and OBJECTIVES[options.objective].output_names(self.with_outputs())
        ):
            raise KorchError(f"the outputs of {self.path} start afresh, and need training. Raise num_epochs.")

    def check_features(self, ours: FeatureConfig) -> None:
        if (theirs := self.features) is None or theirs == ours:
            return
        names = sorted({*ours.settings, *theirs.settings})
        differing = [name for name in names if ours[name] != theirs[name]]
        lines = [f"--{name}={theirs[name]}".lower() for name in names]
        raise KorchError(
            f"init_model={self.path} was trained on other features:\n"
            + "".join(f"  --{name} was {theirs[name]}, and is now {ours[name]}\n" for name in differing)
            + f"Give a feature_config= with these lines: {' '.join(lines)}"
        )

    def _shape(self, objective: str, model: str) -> dict[str, Any]:
        """The options that the weights depend on, and that a run with this objective and model has too."""
        known = self.description
        names = {*names_in("network"), "frame_subsampling_factor"} - {"objective", "optimizer"}
        names -= unused_by(known["objective"], known["model"]) | unused_by(objective, model)
        shape = {name: known[name] for name in sorted(names) if name in known}
        return shape | ({"feature_type": self.features.kind} if self.features else {})
