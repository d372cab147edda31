"""How the units sound in a model's training speech: the `Refiner`'s sums, in a file beside the network."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from orchestrator.base.console import warn
from orchestrator.base.tensors import Array, read_tensors, stated_checksum, write_tensors
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.problems import Problems
from orchestrator.decode.forward import check_dimension
from orchestrator.errors import DamagedFileError, KorchError
from orchestrator.experiment import model_file
from orchestrator.experiment.last_run import stored_plan
from orchestrator.experiment.paths import TRAIN, Experiment, lender_of
from orchestrator.features.store import FeatureSet
from orchestrator.inference.model import Model

FORMAT_VERSION = 1

_FRAMES = 30_000


class Sounds(NamedTuple):
    sums: Array
    scale: str
    """Of the `Cepstra` that were summed."""


class Sample(NamedTuple):
    words: Sequence[str]
    features: Array
    normalised: Array


class SoundsFile:
    """For the network as it is now. The experiment may train another while this object lives."""

    def __init__(self, model: Model) -> None:
        self._path, self._can_learn = model.network.with_suffix(".sounds.safetensors"), bool(model.experiment)
        self._network = stated_checksum(model.network, model_file.FORMAT_VERSION)

    def get(self, learn: Callable[[], Sounds | None]) -> Sounds | None:
        """An experiment learns them on first need."""
        sounds = self._read()
        if not sounds and self._can_learn and (sounds := learn()):
            # It may be read-only.
            with suppress(OSError):
                self.write(sounds)
        return sounds

    def write(self, sounds: Sounds) -> None:
        fields = {"network": self._network, "scale": sounds.scale}
        write_tensors(self._path, FORMAT_VERSION, {"sums": sounds.sums}, fields)

    def _read(self) -> Sounds | None:
        if not self._path.exists():
            return None
        try:
            stored = read_tensors(self._path, FORMAT_VERSION)
        except DamagedFileError as error:
            if self._can_learn:
                return None
            raise DamagedFileError(self._path, f"{error.problem}. Copy or export the model again.") from None
        is_current = stored.fields["network"] == self._network
        return Sounds(stored.tensors["sums"], stored.fields["scale"]) if is_current else None


def training_sample(experiment: Experiment, description: dict[str, Any]) -> Iterator[Sample]:
    """A few minutes, the same each time. The stored features need neither the audio nor its pipes."""
    try:
        (lists, folder), frames = _training_set(experiment), 0
        plain, normalised = FeatureSet(folder, "none"), FeatureSet(folder, description["cmvn"])
        check_dimension(folder, plain.dim, description)
        words = {each.id: each.words for each in read_data_dir(lists, Problems())}
        rows = [row for row, key in enumerate(plain.source_ids) if key in words and plain.frames[row]]
        Random(0).shuffle(rows)
        # Copies at other speeds come last.
        for row in sorted(rows, key=lambda row: plain.ids[row] != plain.source_ids[row]):
            yield Sample(words[plain.source_ids[row]], plain[row], normalised[row])
            if (frames := frames + plain.frames[row]) >= _FRAMES:
                return
    except (KorchError, OSError) as error:
        warn(f"a lone clip may be aligned less exactly, as the training set cannot be read: {error}")


def _training_set(experiment: Experiment) -> tuple[Path, Path]:
    """The lists and the features. Replaced training has none of its own, and any that are alike will do."""
    outer = Experiment(experiment.root.resolve().parent.parent)
    owner = outer if experiment.root.resolve().parent == outer.previous else experiment
    egs_dir = stored_plan(owner).get("options", {}).get("egs_dir")
    maker = Experiment(lender_of(Path(egs_dir))) if egs_dir else owner
    if stored_plan(maker).get("feature_config") != stored_plan(experiment).get("feature_config"):
        raise KorchError(f"{maker.root}, which had its features, is gone or has others now.")
    return owner.data(TRAIN), maker.features(TRAIN)
