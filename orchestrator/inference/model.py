"""All that it takes to transcribe, as found in an experiment or an export."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from orchestrator.base.console import warn
from orchestrator.base.files import digest_file, read_record, write_record
from orchestrator.corpus.utterance import Utterance
from orchestrator.decode.hypotheses import read_choice
from orchestrator.decode.search import Weights
from orchestrator.decode.searchers import Search
from orchestrator.errors import DamagedFileError, InputError, KorchError
from orchestrator.experiment.model_file import read_model, weights_of, write_model
from orchestrator.experiment.paths import Experiment
from orchestrator.features.config import FeatureConfig, Kind, read_feature_config
from orchestrator.features.kinds import kind_of_features, kind_of_model, mismatch, sample_features
from orchestrator.inference.chain_dir import convert_chain_dir, is_chain_dir
from orchestrator.networks.user.source import is_user_module
from orchestrator.recipe.init_model import EXPORTED_NETWORK
from orchestrator.registry import NETWORKS

FORMAT_VERSION = 1

_MANIFEST, _GRAPH = "model.json", "graph"

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Model:
    network: Path
    graph: Path
    search: Search
    weights: Weights
    features: FeatureConfig | None
    """Not known of a model that was trained on ready-made features."""
    scratch: TemporaryDirectory[str] | None = None
    """Where a model of Kaldi's has been converted to. It goes with this object."""
    experiment: Experiment | None = None
    """Where its training set is, unless it is an export."""

    def code(self) -> str | None:
        """The user's class that running it would import, if any."""
        name: str = read_model(self.network).fields["network"]["model"]
        return name if is_user_module(name) else None

    def feature_kind(self) -> Kind | None:
        stored = read_model(self.network)
        return kind_of_model(stored.fields["network"], stored.tensors)

    def check_feature_kind(self, name: Path, data: Path, utterances: Sequence[Utterance]) -> None:
        """Of the ready-made features in `data`, for which the user has named no config."""
        if unlike := mismatch(self.feature_kind(), kind_of_features(sample_features(utterances))):
            raise KorchError(
                f"{data}: it seems that {name} {unlike}. Make them with the training data's config. "
                "If that is done, name it with --mfcc-config or --fbank-config."
            )

    def feature_config(self, name: Path) -> FeatureConfig:
        """For reading audio. `name` is what the user calls the model."""
        if self.features is None:
            raise KorchError(
                f"{name} was trained on ready-made features, so it does not know how to compute them. "
                "Name the Kaldi config that made them, with --mfcc-config FILE or --fbank-config FILE."
            )
        return self.features

    def require_trust(self, trust_code: bool) -> None:
        if not trust_code and (name := self.code()):
            raise KorchError(
                f"{self.network} is made of the Python class {name}, and importing that runs its code. "
                "If you trust it, add --trust-code (in Python, trust_code=True)."
            )

    def write(self, directory: Path) -> None:
        stored = read_model(self.network)
        network = stored.fields["network"]
        network, weights = NETWORKS[network["model"]].standalone(network, weights_of(stored))
        write_model(
            directory / EXPORTED_NETWORK, weights, {**stored.fields, "network": network}, durable=True
        )
        shutil.copytree(self.graph, directory / _GRAPH, ignore=shutil.ignore_patterns(".*"))
        fields = {
            "search": asdict(self.search),
            "weights": asdict(self.weights),
            "features": self.features and asdict(self.features),
            "graph": {path.name: digest_file(path) for path in sorted((directory / _GRAPH).iterdir())},
        }
        write_record(directory / _MANIFEST, FORMAT_VERSION, fields)


def find_model(
    path: Path,
    best: bool,
    mfcc_config: AnyPath | None,
    fbank_config: AnyPath | None,
    graph: AnyPath | None = None,
) -> Model:
    if is_chain_dir(path):
        model = _from_chain_dir(path, best, Path(graph) if graph else None)
    elif graph:
        raise KorchError(f"--graph is for a finished chain model, and {path} is none. Leave it out.")
    elif (path / _MANIFEST).is_file():
        if best:
            raise KorchError(
                f"{path} is an export, which has one model. Export the best one of the experiment."
            )
        model = _from_export(path)
    elif Experiment(path).stamps.is_dir():
        model = _from_experiment(Experiment(path), best)
    else:
        problem = "this is not a model" if path.exists() else "no such directory"
        raise InputError(path, None, f"{problem}. Give an experiment's directory, or one from korch export.")
    if not (mfcc_config or fbank_config):
        return model
    if mfcc_config and fbank_config:
        raise KorchError("there is an MFCC config and an fbank config. Give the one that training used.")
    own, named = model.features, Path(mfcc_config or fbank_config or "")
    rate = (lambda: own.sample_rate) if own else None
    config = read_feature_config("mfcc" if mfcc_config else "fbank", named, rate)
    if own:
        if config != own:
            raise KorchError(f"{path} knows how its features are computed. Leave the feature config out.")
        return model
    if config.logarithmic and (unlike := mismatch(trained := model.feature_kind(), config.kind)):
        # The user has named the kind, and the model's is only judged from its weights.
        warn(f"it seems that {path} {unlike}. If so, give its own config, with --{trained}-config.")
    return replace(model, features=config)


def _from_experiment(experiment: Experiment, best: bool) -> Model:
    if not (experiment.final.exists() and experiment.choice.exists()):
        raise KorchError(
            f"{experiment.root} has not decoded its dev set, which chooses the weights of the search. "
            "Run it to the end. An nnet2 experiment decodes only if it has graph=DIR."
        )
    if best and not experiment.best.exists():
        raise KorchError(
            f"{experiment.root} has no best checkpoint, as none was measured on dev. Use the final model."
        )
    features = _feature_config(read_model(experiment.final).fields.get("features"))
    network = experiment.best if best else experiment.final
    search, weights = read_choice(experiment.choice)
    return Model(network, experiment.graph, search, weights, features, experiment=experiment)


def _from_chain_dir(path: Path, best: bool, graph: Path | None) -> Model:
    """With the search of Kaldi's chain recipes, whose acoustic scale is 1."""
    if best:
        raise KorchError(f"{path} is a chain directory, of which korch runs final.mdl. Leave --best out.")
    scratch = TemporaryDirectory(prefix="korch-")
    network, folder = Path(scratch.name, EXPORTED_NETWORK), Path(scratch.name, _GRAPH)
    convert_chain_dir(path, graph, network, folder)
    return Model(network, folder, Search("hmm", 15.0, 7000), Weights(1.0, 0.0), None, scratch)


def _from_export(directory: Path) -> Model:
    fields = read_record(directory / _MANIFEST, FORMAT_VERSION)
    try:
        search, weights = Search(**fields["search"]), Weights(**fields["weights"])
        features, digests = _feature_config(fields["features"]), dict(fields["graph"])
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedFileError(directory / _MANIFEST, f"a field is missing or wrong ({error})") from None
    for name, digest in digests.items():
        path = directory / _GRAPH / name
        if not path.is_file() or digest_file(path) != digest:
            raise DamagedFileError(
                path, "it is not the file that was exported. Copy or export the model again."
            )
    return Model(directory / EXPORTED_NETWORK, directory / _GRAPH, search, weights, features)


def _feature_config(fields: dict[str, Any] | None) -> FeatureConfig | None:
    return FeatureConfig(**fields) if fields else None
