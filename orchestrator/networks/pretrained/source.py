"""Finds an encoder's files, in a folder or on the hub. Nothing here imports torch or transformers."""

import json
import math
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from orchestrator.base.files import digest_file
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.digests import digest_lines

SAMPLES_IN_AN_OUTPUT = 320

_TIMEOUT_SECONDS = 20
_CONFIG = "config.json"
_PROCESSORS = "preprocessor_config.json", "processor_config.json"
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Only these entries of a config are read, as others can name code to fetch. Width and layers come first.
_WAV2VEC2 = """hidden_size num_hidden_layers num_attention_heads intermediate_size hidden_act layer_norm_eps
    feat_extract_norm feat_extract_activation feat_proj_layer_norm conv_dim conv_stride conv_kernel conv_bias
    num_conv_pos_embeddings num_conv_pos_embedding_groups do_stable_layer_norm adapter_attn_dim num_buckets
    max_bucket_distance"""
_WHISPER = """d_model encoder_layers encoder_attention_heads encoder_ffn_dim activation_function num_mel_bins
    max_source_positions"""
_ENTRIES = {"whisper": _WHISPER.split(), **dict.fromkeys(["wav2vec2", "hubert", "wavlm"], _WAV2VEC2.split())}
_FEATURES_BY_BINS = {80: "whisper", 128: "whisper128"}


def require_transformers() -> None:
    if not find_spec("transformers"):
        raise KorchError("a pretrained encoder needs one more package. Install it: pip install transformers")


@dataclass(frozen=True)
class Encoder:
    """A model's description has it under `encoder`."""

    name: str
    revision: str
    """A commit on the hub, or the digest of a folder's files."""
    place: str | None
    """Its folder, or the file of an export that has its frozen weights. None is the hub."""
    architecture: str
    config: dict[str, Any]
    feature_type: str

    @property
    def width(self) -> int:
        return int(self.config[_ENTRIES[self.architecture][0]])

    @property
    def layers(self) -> int:
        return int(self.config[_ENTRIES[self.architecture][1]])

    @property
    def is_in_export(self) -> bool:
        return Path(self.place or "").suffix == ".safetensors"

    @staticmethod
    def of(description: Mapping[str, Any]) -> "Encoder":
        if "encoder" in description:
            return Encoder(**description["encoder"])
        name, revision = description["model"].partition(":")[2], description["model_revision"]
        files = _Folder(name) if _is_folder(name) else _Hub(name, revision)
        architecture, config, feature_type = _read_config(name, files)
        place = None if isinstance(files, _Hub) else str(files.folder)
        return Encoder(name, revision or files.revision(), place, architecture, config, feature_type)

    def weights(self) -> Path:
        """An export's file, or else one in a folder that has the weights of this revision."""
        if not self.place:
            return _Hub(self.name, self.revision).weights()[0]
        # A folder that is named by a relative path may have moved along with the working directory.
        places = [Path(self.place), *([] if self.is_in_export else [Path(self.name)])]
        if not (found := next(filter(Path.exists, places), None)):
            raise InputError(self.place, None, "the encoder's frozen weights were here. Put them back.")
        if self.is_in_export:
            return found
        if (now := (files := _Folder(str(found))).revision()) != self.revision:
            raise KorchError(
                f"the encoder in {found} has changed: its revision was {self.revision}, and is now {now}. "
                f"Put the old files back, or train again with model_revision={now} stage=train."
            )
        return files.weights()[0]


def _is_folder(name: str) -> bool:
    if Path(name).expanduser().is_dir() and name:
        return True
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) or Path(name).exists():
        raise KorchError(
            f"model=hf:{name}: there is no such folder. Give one, or a name such as hf:openai/whisper-tiny."
        )
    return False


class _Folder:
    def __init__(self, name: str) -> None:
        self.name, self.folder = name, Path(name).expanduser().absolute()

    def first(self, names: Sequence[str]) -> Path | None:
        return next((path for name in names if (path := self.folder / name).is_file()), None)

    def needed(self, names: Sequence[str]) -> Path:
        if not (path := self.first(names)):
            raise KorchError(
                f"model=hf:{self.name} has no {names[0]}. Give a model that transformers has saved."
            )
        return path

    def weights(self) -> list[Path]:
        path = self.needed(_WEIGHTS)
        shards = _read_json(path).get("weight_map", {}).values() if path.suffix == ".json" else ()
        paths = [path, *(self.needed([Path(shard).name]) for shard in sorted(set(shards)))]
        for each in paths:
            if each.suffix != ".json" and not _seems_whole(each):
                raise InputError(each, None, "it is cut short or damaged. Save or download the model again.")
        return paths

    def revision(self) -> str:
        paths = filter(None, [self.first([_CONFIG]), self.first(_PROCESSORS), *self.weights()])
        return digest_lines(_digest(path, path.stat().st_ctime_ns) for path in paths)


def _seems_whole(weights: Path) -> bool:
    """By its index alone. torch's older format, a bare pickle, has none."""
    with weights.open("rb") as stream:
        if weights.suffix != ".safetensors":
            return stream.read(1) == pickle.PROTO or zipfile.is_zipfile(stream)
    try:
        with safe_open(weights, "numpy"):
            return True
    except SafetensorError:
        return False


@cache
def _digest(path: Path, _changed: int) -> str:
    return digest_file(path)


class _Hub(_Folder):
    """A commit's folder in the hub's cache. The network is needed only for a file that is not there yet."""

    def __init__(self, name: str, revision: str | None) -> None:
        from huggingface_hub import try_to_load_from_cache

        if revision and not re.fullmatch("[0-9a-f]{40}", revision):
            raise KorchError(f"model_revision={revision} is no commit. Give all its 40 digits, or none.")
        self.name, self._commit = name, revision
        with self._explaining():
            is_cached = isinstance(try_to_load_from_cache(name, _CONFIG, revision=revision), str)
        if not is_cached:
            self._listed()  # it fails at once, where a download would try for half a minute
        self.folder = self._download(_CONFIG).parent
        self._commit = self.folder.name

    def first(self, names: Sequence[str]) -> Path | None:
        if path := super().first(names):
            return path
        listed = self._listed()
        return next((self._download(name) for name in names if name in listed), None)

    def revision(self) -> str:
        return self.folder.name

    def _listed(self) -> set[str]:
        from huggingface_hub import model_info

        with self._explaining():
            files = model_info(self.name, revision=self._commit, timeout=_TIMEOUT_SECONDS).siblings
        return {each.rfilename for each in files or ()}

    def _download(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        with self._explaining():
            return Path(hf_hub_download(self.name, file, revision=self._commit))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """The client's errors have no common class, and it wraps a refusal as it does a dead network."""
        try:
            yield
        except Exception as error:
            cause = error.__cause__ or error
            if isinstance(error, OSError) and error.errno:
                raise
            status = getattr(getattr(cause, "response", None), "status_code", None)
            model = self.name + (f" at revision {self._commit}" if self._commit else "")
            if status in (401, 403, 404) or type(cause).__name__ == "HFValidationError":
                raise KorchError(
                    f"there is no folder {self.name}, and the hub has no model {model} that you may read. "
                    "Correct the name, or run `hf auth login` for a private or gated model."
                ) from None
            reason = str(cause).strip().partition("\n")[0][:200].rstrip(".")
            raise KorchError(
                f"{model} has not been downloaded, and the hub cannot be reached ({reason}). "
                "Connect to the network, or give a copy of the model as model=hf:FOLDER."
            ) from None


def _read_config(name: str, files: _Folder) -> tuple[str, dict[str, Any], str]:
    """The architecture, the entries that shape it, and its front end."""
    whole = _read_json(path := files.needed([_CONFIG]))
    supported = "Give a Whisper, wav2vec 2.0, XLS-R, MMS, HuBERT or WavLM model."
    if (architecture := str(whole.get("model_type"))) not in _ENTRIES:
        raise KorchError(
            f"model=hf:{name} has the architecture {architecture}, which korch lacks. {supported}"
        )
    entries = _ENTRIES[architecture]
    if lacking := [key for key in entries[:2] if not (isinstance(whole.get(key), int) and whole[key] > 0)]:
        raise InputError(path, None, f"it gives no {lacking[0]}. Save the model again with transformers.")
    feature_type: str | None
    if architecture == "whisper":
        feature_type = _FEATURES_BY_BINS.get(whole.get("num_mel_bins", 80))
    else:
        stated = _read_json(found) if (found := files.first(_PROCESSORS)) else {}
        stated = stated.get("feature_extractor", stated)
        stride = math.prod(whole.get("conv_stride", [SAMPLES_IN_AN_OUTPUT]))
        is_usual = (stated.get("sampling_rate", 16000), stride) == (16000, SAMPLES_IN_AN_OUTPUT)
        feature_type = "wav2vec2" if stated.get("do_normalize", True) else "wav2vec2_raw"
        feature_type = feature_type if is_usual and not whole.get("conv_pos_batch_norm") else None
    if not feature_type:
        raise KorchError(f"model=hf:{name} has input layers unlike the usual {architecture}'s. Give another.")
    return architecture, {key: whole[key] for key in entries if key in whole}, feature_type


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError):
        raise InputError(path, None, "it is not a JSON object. Save or download the model again.") from None
