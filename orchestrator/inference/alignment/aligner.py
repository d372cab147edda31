"""Word times and confidences for known transcripts."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from orchestrator.base.console import say, warn
from orchestrator.base.tensors import Array
from orchestrator.base.wording import counted
from orchestrator.corpus.audio import Audio, AudioReader, blocks_of_samples
from orchestrator.corpus.utterance import Utterance, in_reading_order
from orchestrator.decode.dispatch import minibatches
from orchestrator.decode.forward import check_dimension, run_network
from orchestrator.decode.search import check_scores
from orchestrator.decode.symbols import TOKENS_FILE, read_symbols
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.inference.alignment.boundaries import Refiner
from orchestrator.inference.alignment.cepstra import Cepstra
from orchestrator.inference.alignment.draft import Draft
from orchestrator.inference.alignment.frames import Frames, Outputs, joined
from orchestrator.inference.alignment.inputs import has_own_audio, read_transcribed, transcribed_file
from orchestrator.inference.alignment.pronouncing import Pronouncer
from orchestrator.inference.alignment.result import Alignment
from orchestrator.inference.alignment.tracking import Tracker
from orchestrator.inference.alignment.trained import Sounds, SoundsFile, training_sample
from orchestrator.inference.alignment.viterbi import Ways, best_path, fewest_frames
from orchestrator.inference.chain_dir import is_chain_dir
from orchestrator.inference.model import AnyPath, find_model
from orchestrator.inference.recordings import BLOCK_SECONDS, Recording, SpeechFeatures
from orchestrator.inference.speech import is_clip
from orchestrator.runtime.worker_state import cpu_worker
from orchestrator.slots.worker import JobContext

CLIP_SECONDS = 60
"""Up to this much is aligned in one piece."""

# In nats. A wrong word or two are still given times, but an unsaid sentence would push its neighbours aside.
_SKIP_COST = 100.0
_CLIPS_AT_ONCE = 32
_MOST_WAITING = 2000
_WORDS_SHOWN = 10
_OF_KALDI = (
    "{} is one of Kaldi's nnet2 or chain models, which korch cannot align with: it reads neither their trees "
    "nor their lexicons. Use Kaldi's own align.sh, or a model of objective=ctc or objective=lfmmi."
)


class _Heard(NamedTuple):
    utterance: Utterance
    pieces: Iterable[Frames]
    source: Callable[[], Iterable[Audio]] | Array
    """The audio, or else the features."""


class Aligner:
    def __init__(
        self,
        model: AnyPath,
        *,
        lexicon: AnyPath | None = None,
        best: bool = False,
        mfcc_config: AnyPath | None = None,
        fbank_config: AnyPath | None = None,
        trust_code: bool = False,
    ) -> None:
        """`lexicon` has pronunciations that come before the model's own. See `Transcriber` for the rest."""
        self._name = Path(model)
        if is_chain_dir(self._name) or (self._name / "final.mdl").exists():
            raise KorchError(_OF_KALDI.format(model))
        self._model = find_model(self._name, best, mfcc_config, fbank_config)
        if self._model.search.kind == "hmm":
            raise KorchError(_OF_KALDI.format(model))
        self._model.require_trust(trust_code)
        self._sounds = SoundsFile(self._model)
        self._has_named_features = bool(mfcc_config or fbank_config)
        with cpu_worker() as worker:
            self._network, self._description = worker.trained_network(self._model.network)
        graph, pdfs = self._model.graph, self._description.get("num_pdfs", 0)
        pdf_names = read_symbols(graph / TOKENS_FILE)[1 : 1 + pdfs] if pdfs else ()
        self._outputs = Outputs(self._description["units"], pdf_names)
        self._lexicon = Path(lexicon) if lexicon else None
        self._pronouncer = Pronouncer(graph, self._outputs, self._model.search.unspaced, self._lexicon)
        # Only the kind and the frame shift are taken from the stand-in, where the features are ready-made.
        self._config = self._model.features or FeatureConfig(self._model.feature_kind() or "mfcc")
        self._cepstra = Cepstra(self._config)
        self._step = self._config.frame_shift_seconds * self._network.subsampling

    def data(self, path: AnyPath) -> Iterator[Alignment]:
        """One for each utterance of a data directory, a list, or a folder of recordings and their texts."""
        utterances = read_transcribed(Path(path))
        if self._model.features:
            utterances = [
                replace(each, features=None) if has_own_audio(each) else each for each in utterances
            ]
        self._check_features(Path(path), utterances)
        return self._align(utterances, self._hear_all(Path(path), utterances))

    def file(self, audio: AnyPath, text: str) -> Alignment:
        """A recording of any length, with its whole transcript."""
        utterance = transcribed_file(Path(audio), text)
        reader = AudioReader(int(self._config["channel"]))
        (alignment,) = self._align([utterance], [self._hear(utterance, _blocks(reader, utterance))])
        return alignment

    def samples(self, samples: Array, rate: float, text: str) -> Alignment:
        """From one channel of 16-bit integers, or of floats between -1 and 1."""
        utterance = Utterance("", "", tuple(text.split()))
        heard = self._hear(utterance, partial(blocks_of_samples, samples, rate, BLOCK_SECONDS))
        (alignment,) = self._align([utterance], [heard])
        return alignment

    def learn_sounds(self) -> Sounds | None:
        """From an experiment's training set."""
        model, pronouncer, scale = self._model, self._pronouncer, self._cepstra.scale
        if not (model.experiment and scale):
            return None
        if not (samples := list(training_sample(model.experiment, self._description))):
            return None
        say(f"learning how the units sound, from {counted(len(samples), 'training utterance')}")
        if self._lexicon:
            # What is kept must not depend on one command's lexicon.
            pronouncer = Pronouncer(model.graph, self._outputs, model.search.unspaced)
        texts = [pronouncer.words(each.words) for each in samples]
        ways = pronouncer.ways(dict.fromkeys(chain.from_iterable(texts)))
        refiner = Refiner(self._outputs.any_speech + 1, self._step)
        for words, each in zip(texts, samples, strict=True):
            draft = self._draft(words, ways, self._in_slices(each.normalised))
            refiner.add(draft.units, [self._cepstra.of_features(each.features)])
        refiner.flush()
        return Sounds(refiner.learnt, scale) if refiner.learnt.any() else None

    @cached_property
    def _trained_sums(self) -> Array | None:
        sounds = self._sounds.get(self.learn_sounds)
        # A model of ready-made features takes whichever config the user names.
        return sounds.sums if sounds and sounds.scale == self._cepstra.scale else None

    def _align(self, utterances: Sequence[Utterance], heard: Iterable[_Heard]) -> Iterator[Alignment]:
        ways = self._pronounce(utterances)
        refiner = Refiner(self._outputs.any_speech + 1, self._step, lambda: self._trained_sums)
        waiting: list[Callable[[], Alignment]] = []
        for utterance, pieces, source in heard:
            draft = self._draft(self._pronouncer.words(utterance.words), ways, pieces)
            if isinstance(source, np.ndarray):
                refiner.add(draft.units, [self._cepstra.of_features(source)])
                seconds = len(source) * self._config.frame_shift_seconds
            else:
                seconds = _refine(refiner, draft, self._cepstra, source())
            waiting.append(partial(draft.finished, utterance, seconds, self._model.search.unspaced))
            if refiner.is_full or len(waiting) == _MOST_WAITING:
                refiner.flush()
                yield from (finish() for finish in waiting)
                waiting = []
        refiner.flush()
        yield from (finish() for finish in waiting)

    def _pronounce(self, utterances: Sequence[Utterance]) -> dict[str, Ways]:
        tokens = dict.fromkeys(chain.from_iterable(each.words for each in utterances))
        ways = self._pronouncer.ways(dict.fromkeys(self._pronouncer.words(tokens)))
        if unknown := [word for word, each in ways.items() if self._outputs.any_speech in each[0]]:
            shown = " ".join(unknown[:_WORDS_SHOWN]) + " ..." * (len(unknown) > _WORDS_SHOWN)
            warn(f"the model cannot pronounce {counted(len(unknown), 'word')}, so any speech fits: {shown}")
        return ways

    def _draft(self, words: Sequence[str], known: Mapping[str, Ways], pieces: Iterable[Frames]) -> Draft:
        ways, outputs, rest = [known[word] for word in words], self._outputs, iter(pieces)
        held, most = [outputs.no_frames()], CLIP_SECONDS / self._step
        while (count := sum(len(each.units) for each in held)) <= most and (piece := next(rest, None)):
            held.append(piece)
        if sum(fewest_frames(each, outputs) for each in ways) <= count <= most:
            found = best_path(ways, frames := joined(held), outputs, skip_cost=_SKIP_COST)
        else:
            found, frames = Tracker(ways, outputs, self._step).follow(chain(held, rest))
        return Draft(words, ways, found, frames, outputs, self._step)

    def _check_features(self, path: Path, utterances: Sequence[Utterance]) -> None:
        if not all(each.features for each in utterances):
            self._model.feature_config(self._name)
        if not self._has_named_features:
            self._model.check_feature_kind(self._name, path, utterances)

    def _hear(self, utterance: Utterance, blocks: Callable[[], Iterable[Audio]]) -> _Heard:
        """Only the speech, as it is found."""
        config = self._model.feature_config(self._name)
        check_dimension("the feature config", config.dim, self._description)
        speech = SpeechFeatures(config, self._description["cmvn"], False)
        pieces = speech.pieces(Recording(utterance.id, blocks))
        return _Heard(utterance, (self._frames([matrix], start)[0] for start, matrix in pieces), blocks)

    def _hear_all(self, path: Path, utterances: Sequence[Utterance]) -> Iterator[_Heard]:
        """Clips are normalised by their speakers, as in training. A long silence would spoil that mean."""
        reader = AudioReader(int(self._config["channel"]))
        by_audio = in_reading_order(utterances)
        clips = [each for each in by_audio if each.features or is_clip(_blocks(reader, each)())]
        with tempfile.TemporaryDirectory(prefix="korch-") as scratch:
            rows: dict[str, int] = {}
            if clips:
                write_shard(clips, self._config, [1.0], Path(scratch), 0)
                gather(Path(scratch), 1)
                features = FeatureSet(Path(scratch), self._description["cmvn"])
                plain = FeatureSet(Path(scratch), "none")
                rows = {key: row for row, key in enumerate(features.ids)}
                if features.frames.any():
                    check_dimension(path, features.dim, self._description)
            for first in range(0, len(utterances), _CLIPS_AT_ONCE):
                group = utterances[first : first + _CLIPS_AT_ONCE]
                matrices = {each.id: features[rows[each.id]] for each in group if each.id in rows}
                longest = round(CLIP_SECONDS / self._config.frame_shift_seconds)
                short = {key: matrix for key, matrix in matrices.items() if 0 < len(matrix) <= longest}
                scored = dict(zip(short, self._frames(list(short.values())), strict=True))
                for each in group:
                    if each.id not in rows:
                        yield self._hear(each, _blocks(reader, each))
                        continue
                    pieces = [scored[each.id]] if each.id in scored else self._in_slices(matrices[each.id])
                    source = plain[rows[each.id]] if each.features else _blocks(reader, each)
                    yield _Heard(each, pieces, source)

    def _in_slices(self, features: Array) -> Iterator[Frames]:
        size = self._network.subsampling * round(CLIP_SECONDS / 2 / self._step)
        for first in range(0, len(features), size):
            yield self._frames([features[first : first + size]], first * self._config.frame_shift_seconds)[0]

    def _frames(self, matrices: Sequence[Array], start: float = 0) -> list[Frames]:
        requests = minibatches(np.array([len(each) for each in matrices])) if matrices else []
        with cpu_worker() as worker:
            scored = dict(run_network(worker, self._network, matrices.__getitem__, requests, JobContext()))
        for scores in filter(len, scored.values()):
            check_scores(scores, self._outputs.columns, self._model.graph)
        return [
            self._outputs.frames(scores, start + self._step * np.arange(len(scores)))
            for _, scores in sorted(scored.items())
        ]


def _blocks(reader: AudioReader, utterance: Utterance) -> Callable[[], Iterable[Audio]]:
    return partial(reader.blocks_of, utterance, BLOCK_SECONDS)


def _refine(refiner: Refiner, draft: Draft, cepstra: Cepstra, blocks: Iterable[Audio]) -> float:
    """Returns the seconds of the audio."""
    lengths = []

    def measured() -> Iterator[Audio]:
        for block in blocks:
            lengths.append(len(block.samples) / block.rate)
            yield block

    audio = measured()
    refiner.add(draft.units, cepstra.of_audio(audio))
    for _ in audio:
        pass
    return sum(lengths)
