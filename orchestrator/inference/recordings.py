"""The features of the speech in recordings of any length, normalised as a model expects them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from orchestrator.base.tensors import Array
from orchestrator.corpus.audio import Audio
from orchestrator.features.cmvn import Cmvn, Moments, subtract_sliding_mean
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import encode_features
from orchestrator.inference.speech import Phrase, Stretch, find_speech
from orchestrator.inference.workers import Workers
from orchestrator.kaldi.matrix import decode_matrix

BLOCK_SECONDS = 10.0
_NEAR_SECONDS = 30
# How far long phrases of one voice and microphone differ. Short ones differ more, by what is said in them.
_ALIKE_DB, _SHORT_SECONDS = 5.0, 1.0
_SMALLEST_VARIANCE = 1e-20


class Recording(NamedTuple):
    name: str
    """It seeds the dither, as an utterance's id does."""
    blocks: Callable[[], Iterable[Audio]]


class Piece(NamedTuple):
    start_seconds: float
    features: Array


class _Part(NamedTuple):
    phrase: Phrase
    rows: slice
    moments: Moments


class _Heard(NamedTuple):
    piece: Piece
    parts: list[_Part]


Sound = tuple[str, Stretch] | None
"""A stretch of the recording that has this name. None follows a recording's last."""


class SpeechFeatures:
    def __init__(
        self, config: FeatureConfig, cmvn: Cmvn, norm_vars: bool, same_speaker: Sequence[Recording] = ()
    ) -> None:
        """A speaker is all the speech of `same_speaker`, or else what is near a phrase and sounds like it."""
        self._config, self._cmvn, self._norm_vars = config, cmvn, norm_vars
        self._same_speaker = same_speaker if cmvn == "speaker" else ()
        self._speaker: list[Moments] = []

    def pieces(self, recording: Recording) -> Iterator[Piece]:
        return filter(None, self.pieces_of_all([recording], Workers(0, [])))

    def pieces_of_all(self, recordings: Sequence[Recording], workers: Workers) -> Iterator[Piece | None]:
        """None follows each recording's last. The `workers` must be able to `hear`."""
        if not self._speaker:
            for each in filter(None, workers.map(self.hear, _sounds(self._same_speaker), _seconds)):
                self._speaker = [_pooled([*self._speaker, *(part.moments for part in each.parts)])]
        heard = workers.map(self.hear, _sounds(recordings), _seconds)
        for _ in recordings:
            yield from self._normalised(iter(heard.__next__, None))
            yield None

    def hear(self, sounds: list[Sound]) -> list[_Heard | None]:
        """Leaves out what is too short for a frame."""
        config, computer = self._config, self._config.computer()
        heard: list[_Heard | None] = []
        for sound in sounds:
            if not sound:
                heard.append(None)
                continue
            name, (start, audio, phrases) = sound
            seed = f"{name} {start}" if start else name
            if not len(features := computer.compute(audio.resampled(config.sample_rate), seed)):
                continue
            # Rounded as an experiment stores them, so that both give the same words.
            features = decode_matrix(encode_features(features, config)).copy()
            firsts = [round(phrase.start_seconds / config.frame_shift_seconds) for phrase in phrases]
            parts = [
                _Part(phrase, rows, _moments(features[rows]))
                for phrase, rows in zip(phrases, map(slice, firsts, [*firsts[1:], None]), strict=True)
                if len(features[rows])
            ]
            heard.append(_Heard(Piece(start, features), parts))
        return heard

    def _normalised(self, heard: Iterable[_Heard]) -> Iterator[Piece]:
        reach = _NEAR_SECONDS / self._config.frame_shift_seconds if self._cmvn == "speaker" else 0
        for (piece, parts), near in _with_neighbours(heard, reach):
            if self._cmvn == "sliding":
                subtract_sliding_mean(piece.features)
            for part in parts if self._cmvn in ("speaker", "utterance") else ():
                moments = _pooled(self._speaker or _like(part, near))
                piece.features[part.rows] -= moments.means.astype(np.float32)
                if self._norm_vars:
                    piece.features[part.rows] *= np.maximum(moments.variances, _SMALLEST_VARIANCE) ** -0.5
            yield piece


def _sounds(recordings: Iterable[Recording]) -> Iterator[Sound]:
    for recording in recordings:
        yield from ((recording.name, stretch) for stretch in find_speech(recording.blocks()))
        yield None


def _seconds(sound: Sound) -> float:
    return len(sound[1].audio.samples) / sound[1].audio.rate if sound else 0


def _with_neighbours(pieces: Iterable[_Heard], reach: float) -> Iterator[tuple[_Heard, list[_Part]]]:
    """Each piece, with its parts and those of the pieces that are less than `reach` frames of speech away."""
    behind: deque[_Heard] = deque()
    ahead: deque[_Heard] = deque()

    def beyond_first(queue: deque[_Heard]) -> int:
        return sum(len(each.piece.features) for each in queue) - len(queue[0].piece.features)

    def advance() -> tuple[_Heard, list[_Part]]:
        near = [part for each in (*behind, *ahead) for part in each.parts]
        behind.append(heard := ahead.popleft())
        while behind and beyond_first(behind) >= reach:
            behind.popleft()
        return heard, near

    for heard in pieces:
        ahead.append(heard)
        while ahead and beyond_first(ahead) >= reach:
            yield advance()
    while ahead:
        yield advance()


def _like(part: _Part, near: Sequence[_Part]) -> list[Moments]:
    """A breath or a click would be as loud as speech once it had lost its own mean, so it takes speech's."""
    own = part.phrase
    if own.faint and (clear := [index for index, each in enumerate(near) if not each.phrase.faint]):
        place = next(index for index, each in enumerate(near) if each is part)
        own = near[min(clear, key=lambda index: abs(index - place))].phrase
    levels = np.array([each.phrase.levels for each in near])
    seconds = np.array([each.phrase.seconds for each in near])
    allowed = _ALIKE_DB**2 * (1 + _SHORT_SECONDS / own.seconds + _SHORT_SECONDS / seconds)
    alike = np.square(levels - own.levels).mean(1) <= allowed
    return [each.moments for each in compress(near, alike)]


def _moments(features: Array) -> Moments:
    wide = features.astype(np.float64)
    return Moments(np.array([len(wide)]), wide.mean(0, keepdims=True), wide.var(0, keepdims=True))


def _pooled(groups: Sequence[Moments]) -> Moments:
    joined: list[Array] = [np.concatenate(field) for field in zip(*groups, strict=True)]
    return Moments(*joined).pooled(np.zeros(len(groups), np.intp), 1)
