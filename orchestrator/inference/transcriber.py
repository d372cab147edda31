"""Text, word times and confidences from audio files, data directories or samples."""

import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate, takewhile
from operator import itemgetter
from pathlib import Path
from typing import get_args

from orchestrator.base.tensors import Array
from orchestrator.corpus.audio import AudioReader, blocks_of_samples, estimate_seconds
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.kaldi_inputs import read_given
from orchestrator.corpus.utterance import Utterance
from orchestrator.decode.dispatch import minibatches
from orchestrator.decode.forward import check_dimension
from orchestrator.decode.nbest import MOST_ALTERNATIVES, in_a_row
from orchestrator.decode.recognised import Recognised
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.given import index_given
from orchestrator.features.store import gather
from orchestrator.inference.folders import find_recordings
from orchestrator.inference.model import AnyPath, find_model
from orchestrator.inference.recogniser import Batch, Recogniser
from orchestrator.inference.recordings import BLOCK_SECONDS, Piece, Recording, SpeechFeatures
from orchestrator.inference.transcript import Segment, Transcript
from orchestrator.inference.word_list import favour
from orchestrator.inference.workers import JOB_SECONDS, UseGpu
from orchestrator.registry import NETWORKS
from orchestrator.runtime.worker_state import cpu_worker

_SHARD_UTTERANCES = 20

Progress = Callable[[float, float], None]
"""It is told the seconds of audio that are done, and those of all."""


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
        words: AnyPath | Iterable[str] | None = None,
        boost: float = 10,
        cores: int = 1,
        use_gpu: UseGpu = "no",
    ) -> None:
        """`model` is an experiment or an export. `best` takes an experiment's best checkpoint by dev WER.

        A model that was trained on ready-made features needs the Kaldi config that made them, to read audio.
        One of a user's own module needs `trust_code`, since that module is imported.
        A chain directory needs Kaldi's `graph` directory, unless it has one of that name.
        `words` is a file of words and phrases, or its lines. They are added, and favoured by `boost`.
        """
        if cores < 1 or use_gpu not in get_args(UseGpu):
            raise KorchError(f"give cores of 1 or more, and use_gpu as one of {', '.join(get_args(UseGpu))}.")
        self._cores, self._use_gpu = cores, use_gpu
        self._name = Path(model)
        self._model = find_model(self._name, best, mfcc_config, fbank_config, graph)
        self._has_named_features = bool(mfcc_config or fbank_config)
        self._model.require_trust(trust_code)
        self._searcher = self._model.search.open(self._model.graph)
        if words is not None:
            # It goes with this object.
            self._favouring = tempfile.TemporaryDirectory(prefix="korch-")
            listed = Path(words) if isinstance(words, str | os.PathLike) else words
            favour(self._model, listed, boost, Path(self._favouring.name))
            self._searcher = self._model.search.open(Path(self._favouring.name))
        with cpu_worker() as worker:
            self._network, self._description = worker.trained_network(self._model.network)
        # Only the frame shift is taken from the stand-in, where the features are ready-made.
        self._config = self._model.features or FeatureConfig("mfcc")

    def files(
        self,
        paths: AnyPath | Iterable[AnyPath],
        *,
        times: bool = False,
        nbest: int = 0,
        same_speaker: bool = False,
        progress: Progress | None = None,
    ) -> Iterator[Transcript]:
        """One for each audio file, in order, also in folders. With `same_speaker`, all share a mean."""
        given = [paths] if isinstance(paths, str | os.PathLike) else paths
        files = [each.path for each in find_recordings(map(Path, given))]
        reader = AudioReader(int(self._config["channel"]))
        recordings = [Recording(path.stem, partial(reader.blocks, path, BLOCK_SECONDS)) for path in files]
        starts = [0.0, *accumulate(map(_duration, files if progress else ()))]

        def reach(number: int, seconds: float) -> None:
            if progress:
                progress(min(starts[number] + seconds, starts[number + 1]), starts[-1])

        yield from self._transcribe(_ids(files), recordings, times, nbest, same_speaker, reach)

    def samples(self, samples: Array, rate: float, *, times: bool = False, nbest: int = 0) -> Transcript:
        """From one channel of 16-bit integers, or of floats between -1 and 1."""
        recording = Recording("", partial(blocks_of_samples, samples, rate, BLOCK_SECONDS))
        (transcript,) = self._transcribe([""], [recording], times, nbest, False, lambda *_: None)
        return transcript

    def data_dir(
        self,
        path: AnyPath,
        *,
        times: bool = False,
        nbest: int = 0,
        online_ivector_dir: AnyPath | None = None,
        progress: Progress | None = None,
        _utterances: Sequence[Utterance] = (),
    ) -> list[Transcript]:
        """A Kaldi data directory, in the order of its ids, exactly as the experiment would decode it.

        `_utterances` is for korch's own command, which may have read the directory already.
        """
        recogniser = self._recogniser(times, nbest)
        utterances = _utterances or read_data_dir(Path(path), needs_text=False)
        if not utterances[0].features:
            self._model.feature_config(self._name)
        else:
            NETWORKS[self._description["model"]].check_ready_made(str(path))
            if not self._has_named_features:
                self._model.check_feature_kind(self._name, Path(path, "feats.scp"), utterances)
        ivectors = [Path(online_ivector_dir)] if online_ivector_dir else []
        if bool(ivectors) != bool(self._description.get("ivector_dim")):
            fix = (
                "takes no i-vectors. Leave them out."
                if ivectors
                else "takes i-vectors. Add --online-ivector-dir DIR."
            )
            raise KorchError(f"{self._name} {fix}")
        shards, step = _shards(utterances), self._config.frame_shift_seconds
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="korch-")))

            def write_shards(numbers: list[int]) -> list[list[Path]]:
                return [write_shard(shards[each], self._config, [1.0], scratch, each) for each in numbers]

            is_long = _is_long(map(estimate_seconds, utterances))
            workers = stack.enter_context(recogniser.running(*self._devices(is_long), write_shards))
            list(workers.map(write_shards, range(len(shards)), lambda _: JOB_SECONDS))
            gather(scratch, len(shards))
            if "norm_vars" in self._description:
                given = read_given(Path(path), utterances, ivectors, self._description["cmvn"])
                index_given(scratch, utterances, given, self._config)
            with cpu_worker() as worker:
                features = worker.features(scratch, self._description)
            check_dimension(Path(path), features.dim, self._description)
            seconds = features.frames * step
            batches = (
                Batch(rows, [features[row] for row in rows.tolist()], float(seconds[rows].sum()))
                for rows in minibatches(features.frames)
            )
            found, done, total = {}, 0.0, float(seconds.sum())
            for rows, results in recogniser.recognise(batches):
                for row, result in zip(rows.tolist(), results, strict=True):
                    found[row] = self._joined(
                        features.ids[row], [(0.0, seconds.item(row), result)], times, nbest
                    )
                if progress:
                    progress(done := min(done + float(seconds[rows].sum()), total), total)
            return [found[row] for row in range(len(found))]

    def _speech(self, same_speaker: Sequence[Recording]) -> SpeechFeatures:
        self._model.feature_config(self._name)
        if self._description.get("ivector_dim"):
            raise KorchError(
                f"{self._name} takes i-vectors, which korch cannot compute. "
                "Give a data directory, with --online-ivector-dir DIR."
            )
        check_dimension("the feature config", self._config.dim, self._description)
        cmvn, norm_vars = self._description["cmvn"], self._description.get("norm_vars", False)
        return SpeechFeatures(self._config, cmvn, norm_vars, same_speaker)

    def _recogniser(self, times: bool, nbest: int) -> Recogniser:
        if not 0 <= nbest <= MOST_ALTERNATIVES:
            raise KorchError(f"nbest is {nbest}. Ask for up to {MOST_ALTERNATIVES:,} readings.")
        return Recogniser(
            self._network, self._model.network, self._searcher, self._model.weights, times, nbest
        )

    def _devices(self, is_long: bool) -> tuple[int, UseGpu]:
        """A little audio is done before workers or a GPU have started."""
        if is_long:
            return self._cores, self._use_gpu
        return 1, "no" if self._use_gpu == "optional" else self._use_gpu

    def _transcribe(
        self,
        keys: Sequence[str],
        recordings: Sequence[Recording],
        times: bool,
        nbest: int,
        same_speaker: bool,
        reach: Callable[[int, float], None],
    ) -> Iterator[Transcript]:
        """`reach` is told the number of a recording, and how many of its seconds are done."""
        recogniser, speech = self._recogniser(times, nbest), self._speech(recordings if same_speaker else [])
        blocks = (len(block.samples) / block.rate for each in recordings for block in each.blocks())
        is_long = (self._cores > 1 or self._use_gpu == "optional") and _is_long(blocks)

        def batch(piece: Piece | None) -> Batch:
            if not piece:
                return Batch(None, [], 0)
            seconds = len(piece.features) * self._config.frame_shift_seconds
            return Batch((piece.start_seconds, piece.start_seconds + seconds), [piece.features], seconds)

        with recogniser.running(*self._devices(is_long), speech.hear) as workers:
            found = recogniser.recognise(map(batch, speech.pieces_of_all(recordings, workers)))
            for number, key in enumerate(keys):
                parts = []
                for (start, end), (result,) in takewhile(itemgetter(0), found):
                    parts.append((start, end, result))
                    reach(number, end)
                reach(number, math.inf)
                yield self._joined(key, parts, times, nbest)

    def _joined(
        self, key: str, parts: Sequence[tuple[float, float, Recognised]], times: bool, nbest: int
    ) -> Transcript:
        """Each part has its start and its end."""
        step = self._config.frame_shift_seconds * self._network.subsampling
        words = [word for *_, part in parts for word in part.words]
        spans = [
            (at + span.first * step, at + span.end * step) for at, _, part in parts for span in part.spans
        ]
        confidences = [each for *_, part in parts for each in part.confidences]
        segments = [Segment(start, end, part.nbest) for start, end, part in parts if nbest]
        readings = in_a_row([each.nbest for each in segments], nbest)
        unspaced = self._model.search.unspaced
        return Transcript(
            key, words, spans if times else None, unspaced, confidences if times else None, readings, segments
        )


def _is_long(seconds: Iterable[float]) -> bool:
    """A fault in the audio is left to be found in its turn."""
    with suppress(KorchError):
        return any(total > JOB_SECONDS for total in accumulate(seconds))
    return False


def _duration(path: Path) -> float:
    with suppress(KorchError):
        return AudioReader().probe_file(path).seconds
    return 0


def _shards(utterances: Iterable[Utterance]) -> list[list[Utterance]]:
    """The segments of a recording stay together, so that it is decoded once."""
    shards: list[list[Utterance]] = [[]]
    for utterance in sorted(utterances, key=lambda each: each.audio or ""):
        if len(shards[-1]) >= _SHARD_UTTERANCES and utterance.audio != shards[-1][-1].audio:
            shards.append([])
        shards[-1].append(utterance)
    return shards


def _ids(files: Sequence[Path]) -> list[str]:
    """A file's name without its suffix, or its whole path where names repeat. An id holds no spaces."""
    names = [re.sub(r"\s", "_", path.stem) for path in files]
    uses = Counter(names)
    return [
        name if uses[name] == 1 else re.sub(r"\s", "_", str(path))
        for name, path in zip(names, files, strict=True)
    ]
