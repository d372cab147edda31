"""Audio that libsndfile misreads or does not know, decoded by FFmpeg through PyAV."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any, BinaryIO

import av
import numpy as np
import soxr
from numpy.typing import NDArray

from orchestrator.corpus.container import CUT, MP3_SLACK_SAMPLES, AudioError, Part, Window

Samples = NDArray[np.float32]
"""[samples, channels], between -1 and 1"""
_Opener = Callable[[], BinaryIO]

# Playlists and the like are left out, since they would open other files, or the network.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,shn,sox,"
    "tta,w64,wav,wv"
)
_FIX = "Copy it again, or convert it to WAV, as `ffmpeg -i FILE -f wav - |` in wav.scp does."
_DAMAGED = "the audio is cut short or damaged. Copy the file again."
_MOST_SPOILT_FRAMES, _MOST_SPOILT_SHARE = 3, 0.02
# A later one is a clock that has wrapped, or another programme's.
_LATEST_START_SECONDS = 3600


class Decoded:
    """All parts, at the rate and with the channels of the first.

    It decodes forwards and never seeks, since times in such files are rough. So read in the order of time.
    """

    def __init__(self, opener: _Opener, parts: Sequence[Part]) -> None:
        self._opener, self._parts = opener, parts
        with _open(opener, parts[0]) as track:
            self.samplerate: int = track.rate
            self.channels: int = track.channels
        self._rewind()

    @cached_property
    def frames(self) -> int:
        return round(sum(_seconds(self._opener, part) for part in self._parts) * self.samplerate)

    def excerpt(self, first: int, count: int | None) -> Samples:
        """Fewer than `count` at the end."""
        if first < self._start:
            self._rewind()
        last = math.inf if count is None else first + count
        while True:
            while self._held and self._start + len(self._held[0]) <= first:
                self._start += len(self._held.popleft())
            if self._end >= last or (block := next(self._blocks, None)) is None:
                break
            self._held.append(block)
            self._end += len(block)
        held = np.concatenate([np.empty((0, self.channels), np.float32), *self._held])
        return held[first - self._start :][:count]

    def _rewind(self) -> None:
        blocks = chain.from_iterable(map(partial(_decode, self._opener), self._parts))
        self._blocks = _alike(blocks, self.samplerate, self.channels)
        self._start = self._end = 0
        self._held: deque[Samples] = deque()


def _alike(blocks: Iterator[tuple[int, Samples]], rate: int, channels: int) -> Iterator[Samples]:
    for own_rate, run in groupby(blocks, itemgetter(0)):
        resampler = None if own_rate == rate else soxr.ResampleStream(own_rate, rate, channels)
        for _, block in run:
            if block.shape[1] != channels:
                block = block.mean(1, keepdims=True).repeat(channels, 1)
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(np.empty((0, channels), np.float32), last=True)


def _seconds(opener: _Opener, part: Part) -> float:
    with _open(opener, part) as track:
        # An MP3 file with no header has nothing to trim, so its frames need only be counted.
        if track.container.format.name == "mp3" and not track.start_time and not part.may_be_short:
            return float(sum(each.duration or 0 for each in track.container.demux(track)) * track.time_base)
    return sum(len(block) / rate for rate, block in _decode(opener, part))


def _decode(opener: _Opener, part: Part) -> Iterator[tuple[int, Samples]]:
    """Each block with its rate."""
    with _open(opener, part) as track:
        is_mp3, count, spoilt = track.codec_context.name.startswith("mp3"), 0, 0
        yield from _silence_before(track)
        for number, packet in enumerate(track.container.demux(track)):
            try:
                blocks = [(frame.rate, _samples(frame)) for frame in packet.decode()]
            except av.FFmpegError:
                if not is_mp3 or (spoilt := spoilt + 1) > _MOST_SPOILT_FRAMES + _MOST_SPOILT_SHARE * number:
                    raise AudioError(_DAMAGED) from None
                # A tag between two frames spoils the second. Silence keeps the later times right.
                size = round((packet.duration or 0) * track.time_base * track.rate)
                blocks = [(track.rate, np.zeros((size, track.channels), np.float32))]
            count += sum(len(block) for _, block in blocks)
            yield from blocks
        is_stated = track.duration and (part.may_be_short or track.container.format.name == "flac")
        if is_stated and count < track.duration * track.time_base * track.rate - is_mp3 * MP3_SLACK_SAMPLES:
            raise AudioError(CUT)


def _silence_before(track: Any) -> Iterator[tuple[int, Samples]]:
    """A film's sound may start after its picture, and times count from the start of the film."""
    if track.start_time is None or track.container.start_time is None:
        return
    late = track.start_time * track.time_base - track.container.start_time / av.time_base
    count = round(late * track.rate) if late < _LATEST_START_SECONDS else 0
    for first in range(0, count, track.rate):
        yield track.rate, np.zeros((min(track.rate, count - first), track.channels), np.float32)


@contextmanager
def _open(opener: _Opener, part: Part) -> Iterator[Any]:
    """Its first audio track."""
    options = {"format_whitelist": _FORMATS}
    try:
        with (
            opener() as stream,
            av.open(Window(stream, part), "r", container_options=options, metadata_errors="ignore") as file,
        ):
            tracks = file.streams.audio
            if not (tracks and tracks[0].codec_context and tracks[0].rate and tracks[0].channels):
                raise AudioError(f"cannot decode any audio in this {file.format.long_name} file. {_FIX}")
            yield tracks[0]
    except av.FFmpegError:
        raise AudioError(f"cannot decode the audio: it is damaged, or of no known format. {_FIX}") from None


def _samples(frame: av.AudioFrame) -> Samples:
    values: NDArray[Any] = frame.to_ndarray()
    values = values.T if frame.format.is_planar else values.reshape(frame.samples, -1)
    if values.dtype.kind == "f":
        return values.astype(np.float32, copy=False)
    # 8 bits are unsigned.
    return np.ldexp(values.astype(np.float32), 1 - 8 * values.itemsize) - np.float32(values.dtype.kind == "u")
