"""Text, and word times, from audio files, data directories or samples."""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.audio import AudioReader, blocks_of_samples
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.kaldi_inputs import read_given
from orchestrator.decode.dispatch import minibatches
from orchestrator.decode.forward import check_dimension, run_network
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.given import index_given
from orchestrator.features.kinds import kind_of_features, mismatch, sample_features
from orchestrator.features.store import gather
from orchestrator.inference.model import AnyPath, find_model
from orchestrator.inference.recordings import BLOCK_SECONDS, Recording, SpeechFeatures
from orchestrator.inference.transcript import Transcript
from orchestrator.runtime.worker_state import cpu_worker
from orchestrator.slots.worker import JobContext


class Transcriber:
    def __init__(
        self,
        model: AnyPath,
        *,
        best: bool = False,
        mfcc_config: AnyPath | None = None,
        fbank_config: AnyPath | None = None,
        trust_code: bool = False,
        graph: AnyPath | None = None,
    ) -> None:
        """`model` is an experiment or an export. `best` takes an experiment's best checkpoint by dev WER.

        A model that was trained on ready-made features needs the Kaldi config that made them, to read audio.
        One of a user's own module needs `trust_code`, since that module is imported.
        A chain directory needs Kaldi's `graph` directory, unless it has one of that name.
        """
        self._name = Path(model)
        self._model = find_model(self._name, best, mfcc_config, fbank_config, graph)
        self._has_named_features = bool(mfcc_config or fbank_config)
        self._model.require_trust(trust_code)
        self._searcher = self._model.search.open(self._model.graph)
        with cpu_worker() as worker:
            self._network, self._description = worker.trained_network(self._model.network)
        # Only the frame shift is taken from the stand-in, where the features are ready-made.
        self._config = self._model.features or FeatureConfig("mfcc")

    def files(
        self, paths: Iterable[AnyPath], *, times: bool = False, same_speaker: bool = False
    ) -> Iterator[Transcript]:
        """One transcript for each audio file, in order. With `same_speaker`, all share one mean."""
        files = [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))
        reader = AudioReader(int(self._config["channel"]))
        recordings = [Recording(path.stem, partial(reader.blocks, path, BLOCK_SECONDS)) for path in files]
        speech = self._speech(recordings if same_speaker else [])
        for key, recording in zip(_ids(files), recordings, strict=True):
            yield self._transcribe(key, recording, speech, times)

    def samples(self, samples: Array, rate: float, *, times: bool = False) -> Transcript:
        """From one channel of 16-bit integers, or of floats between -1 and 1."""
        recording = Recording("", partial(blocks_of_samples, samples, rate, BLOCK_SECONDS))
        return self._transcribe("", recording, self._speech([]), times)

    def data_dir(
        self, path: AnyPath, *, times: bool = False, online_ivector_dir: AnyPath | None = None
    ) -> list[Transcript]:
        """A Kaldi data directory, in the order of its ids, exactly as the experiment would decode it."""
        utterances = read_data_dir(Path(path), needs_text=False)
        if not utterances[0].features:
            self._require_config()
        elif not self._has_named_features and (
            unlike := mismatch(self._model.feature_kind(), kind_of_features(sample_features(utterances)))
        ):
            raise KorchError(
                f"{Path(path, 'feats.scp')}: it seems that {self._name} {unlike}. Make them with the "
                "training data's config. If that is done, name it with --mfcc-config or --fbank-config."
            )
        ivectors = [Path(online_ivector_dir)] if online_ivector_dir else []
        if bool(ivectors) != bool(self._description.get("ivector_dim")):
            fix = (
                "takes no i-vectors. Leave them out."
                if ivectors
                else "takes i-vectors. Add --online-ivector-dir DIR."
            )
            raise KorchError(f"{self._name} {fix}")
        with tempfile.TemporaryDirectory(prefix="korch-") as scratch:
            write_shard(utterances, self._config, [1.0], Path(scratch), 0)
            gather(Path(scratch), 1)
            if "norm_vars" in self._description:
                given = read_given(Path(path), utterances, ivectors, self._description["cmvn"])
                index_given(Path(scratch), utterances, given, self._config)
            with cpu_worker() as worker:
                features = worker.features(Path(scratch), self._description)
            check_dimension(Path(path), features.dim, self._description)
            found = self._decode(features.__getitem__, minibatches(features.frames), times)
            return [
                Transcript(key, *found[row], self._model.search.unspaced)
                for row, key in enumerate(features.ids)
            ]

    def _speech(self, same_speaker: Sequence[Recording]) -> SpeechFeatures:
        self._require_config()
        if self._description.get("ivector_dim"):
            raise KorchError(
                f"{self._name} takes i-vectors, which korch cannot compute. "
                "Give a data directory, with --online-ivector-dir DIR."
            )
        check_dimension("the feature config", self._config.dim, self._description)
        cmvn, norm_vars = self._description["cmvn"], self._description.get("norm_vars", False)
        return SpeechFeatures(self._config, cmvn, norm_vars, same_speaker)

    def _require_config(self) -> None:
        if self._model.features is None:
            raise KorchError(
                f"{self._name} was trained on ready-made features, so it does not know how to compute them. "
                "Name the Kaldi config that made them, with --mfcc-config FILE or --fbank-config FILE."
            )

    def _transcribe(self, key: str, recording: Recording, speech: SpeechFeatures, times: bool) -> Transcript:
        words, seconds = [], []
        for offset, features in speech.pieces(recording):
            own_words, own_times = self._decode([features].__getitem__, [np.array([0])], times)[0]
            words += own_words
            seconds += [(offset + start, offset + end) for start, end in own_times or ()]
        return Transcript(key, words, seconds if times else None, self._model.search.unspaced)

    def _decode(
        self, features: Callable[[int], Array], requests: Sequence[Array], times: bool
    ) -> dict[int, tuple[list[str], list[tuple[float, float]] | None]]:
        with cpu_worker() as worker:
            scored = run_network(worker, self._network, features, requests, JobContext())
            if times:
                return {row: self._timed(scores) for row, scores in scored}
            found = self._searcher.decode_all(scored, [self._model.weights])
            return {row: (words, None) for row, (words,) in found}

    def _timed(self, scores: Array) -> tuple[list[str], list[tuple[float, float]]]:
        spans = self._searcher.timed(scores, self._model.weights)
        step = self._config.frame_shift_seconds * self._network.subsampling
        return [span.text for span in spans], [(span.first * step, span.end * step) for span in spans]


def _ids(files: Sequence[Path]) -> list[str]:
    """A file's name without its suffix, or its whole path where names repeat. An id holds no spaces."""
    names = [re.sub(r"\s", "_", path.stem) for path in files]
    uses = Counter(names)
    return [
        name if uses[name] == 1 else re.sub(r"\s", "_", str(path))
        for name, path in zip(names, files, strict=True)
    ]
