"""The features of recordings of any length, in pieces that are cut at pauses."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from orchestrator.corpus.audio import Audio
from orchestrator.features.cmvn import Cmvn, Moments
from orchestrator.features.compute import FeatureComputer
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import encode_features
from orchestrator.kaldi.matrix import decode_matrix
from orchestrator.tensors import Array

BLOCK_SECONDS = 10.0
_SHORTEST_PIECE_SECONDS, _LONGEST_PIECE_SECONDS = 15, 30
_PAUSE_SECONDS = 0.3
_SMALLEST_VARIANCE = 1e-20


class Recording(NamedTuple):
    name: str
    """It seeds the dither, as an utterance's id does."""
    blocks: Callable[[], Iterable[Audio]]


class Piece(NamedTuple):
    start_seconds: float
    features: Array


class SpeakerFeatures:
    """Of recordings that share a speaker. They are read twice if a model wants the speaker's mean."""

    def __init__(
        self, recordings: Iterable[Recording], config: FeatureConfig, cmvn: Cmvn, norm_vars: bool
    ) -> None:
        self._config, self._cmvn, self._norm_vars = config, cmvn, norm_vars
        self._speaker = Moments(np.zeros(1), np.zeros((1, config.dim)), np.zeros((1, config.dim)))
        for recording in recordings if cmvn == "speaker" else ():
            for _, features in self._raw(recording):
                self._speaker = _joined(self._speaker, _moments(features))

    def pieces(self, recording: Recording) -> Iterator[Piece]:
        for start, features in self._raw(recording):
            moments = _moments(features) if self._cmvn == "utterance" else self._speaker
            features -= moments.means.astype(np.float32)
            if self._norm_vars:
                features *= np.maximum(moments.variances, _SMALLEST_VARIANCE) ** -0.5
            yield Piece(start, features)

    def _raw(self, recording: Recording) -> Iterator[Piece]:
        computer = FeatureComputer(self._config)
        for start, audio in cut_at_pauses(recording.blocks()):
            seed = f"{recording.name} {start}" if start else recording.name
            if len(features := computer.compute(audio.resampled(self._config.sample_rate), seed)):
                # Rounded as an experiment stores them, so that both give the same words.
                yield Piece(start, decode_matrix(encode_features(features, self._config)).copy())


def cut_at_pauses(blocks: Iterable[Audio]) -> Iterator[tuple[float, Audio]]:
    """Each piece, after its start in seconds. Audio that is short enough stays whole."""
    samples, rate, done = np.zeros(0, np.float32), 1.0, 0
    for block in blocks:
        samples, rate = np.concatenate([samples, block.samples]), block.rate
        shortest, longest = round(_SHORTEST_PIECE_SECONDS * rate), round(_LONGEST_PIECE_SECONDS * rate)
        while len(samples) > longest:
            cut = shortest + _quietest(samples[shortest:longest], max(round(_PAUSE_SECONDS * rate), 1))
            yield done / rate, Audio(samples[:cut], rate)
            samples, done = samples[cut:], done + cut
    if len(samples):
        yield done / rate, Audio(samples, rate)


def _quietest(samples: Array, width: int) -> int:
    """The middle of the stretch of that width that has the least energy."""
    energy = np.cumsum(np.square(samples - samples.mean(), dtype=np.float64))
    return int(np.argmin(energy[width:] - energy[:-width])) + width // 2


def _moments(features: Array) -> Moments:
    wide = features.astype(np.float64)
    return Moments(np.array([len(wide)]), wide.mean(0, keepdims=True), wide.var(0, keepdims=True))


def _joined(one: Moments, other: Moments) -> Moments:
    both: list[Array] = [np.concatenate(pair) for pair in zip(one, other, strict=True)]
    return Moments(*both).pooled(np.zeros(2, np.intp), 1)
