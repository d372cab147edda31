"""How the units sound in a model's training speech: the `Refiner`'s sums, in a file beside the network."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from random import Random

from orchestrator.base.tensors import Array, checksum_of, read_tensors, stated_checksum, write_tensors
from orchestrator.corpus.audio import estimate_seconds
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.sources import is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import DamagedFileError, InputError
from orchestrator.experiment import model_file
from orchestrator.inference.alignment.inputs import has_own_audio
from orchestrator.inference.model import Model

FORMAT_VERSION = 1

_SECONDS = 300


class SoundsFile:
    """For the network as it is now. The experiment may train another while this object lives."""

    def __init__(self, model: Model) -> None:
        self._path = model.network.with_suffix(".sounds.safetensors")
        self._can_relearn = bool(model.training_data)
        self._key = {
            "network": stated_checksum(model.network, model_file.FORMAT_VERSION),
            # A model of ready-made features takes whichever config the user names.
            "features": checksum_of({}, asdict(model.features) if model.features else {}),
        }

    def read(self) -> Array | None:
        if not self._path.exists():
            return None
        try:
            stored = read_tensors(self._path, FORMAT_VERSION)
        except DamagedFileError as error:
            if self._can_relearn:
                return None
            raise DamagedFileError(self._path, f"{error.problem}. Copy or export the model again.") from None
        return stored.tensors["sums"] if stored.fields == self._key else None

    def write(self, sums: Array) -> None:
        write_tensors(self._path, FORMAT_VERSION, {"sums": sums}, self._key)


def training_sample(model: Model, runs_pipes: bool) -> Iterator[Utterance]:
    """A few minutes, the same each time, of the audio that is still there."""
    if not (model.training_data and model.features):
        return
    try:
        utterances = read_data_dir(model.training_data, Problems())
    except (InputError, OSError):
        return
    Random(0).shuffle(utterances)
    seconds = 0.0
    for each in utterances:
        if has_own_audio(each) or (runs_pipes and is_pipe(each.audio or "")):
            yield replace(each, features=None)
            if (seconds := seconds + estimate_seconds(each)) >= _SECONDS:
                return
