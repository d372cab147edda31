"""Audio from files and pipes, by libsndfile where it reads all of it, and else by FFmpeg."""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import median_high
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from orchestrator.corpus.container import (
    CUT,
    MP3_SLACK_SAMPLES,
    AudioError,
    Header,
    Window,
    archive_entry,
    find_parts,
)
from orchestrator.corpus.sampling import sample_of, sampled_sum
from orchestrator.corpus.sources import PipeError, audio_files, in_archive, is_pipe, run_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError

if TYPE_CHECKING:
    from orchestrator.corpus.ffmpeg import Decoded

# As Kaldi's extract-segments allows.
MAX_OVERSHOOT_SECONDS = 0.5

_FULL_SCALE = 32768
# Filters can take samples past full scale, but not this far.
_MOST_OVERDRIVE = 8
_UNKNOWN_FRAMES = 2**63 - 1
_GUESSED_BYTES_PER_SECOND = 16_000
_GUESSED_SECONDS = 10.0
_RATES_SAMPLED = 7
_NARROW_BAND, _WIDE_BAND = 8000, 16000
_EMPTY = "the audio is empty. Replace it, or remove the utterance."


class Audio(NamedTuple):
    samples: NDArray[np.float32]
    """One channel, on the 16-bit scale that Kaldi expects."""
    rate: float

    def resampled(self, rate: float, speed: float = 1.0) -> NDArray[np.float32]:
        """The samples at another rate. As with `sox speed`, tempo and pitch change together."""
        if self.rate * speed == rate:
            return self.samples
        samples: NDArray[np.float32] = soxr.resample(self.samples, self.rate * speed, rate)
        return samples


class _Plain(soundfile.SoundFile):  # type: ignore[misc]
    """A file that libsndfile reads whole, and can seek in."""

    _place = 0

    def seekable(self) -> bool:
        """Otherwise soundfile seeks after each read, which makes the MP3 decoder print false errors."""
        return False

    def excerpt(self, first: int, count: int | None) -> NDArray[np.float32]:
        """[samples, channels]. Fewer than `count` at the end."""
        left = max(self.frames - first, 0)
        count = left if count is None else min(count, left)
        if count and first != self._place:
            self.seek(first)
        channels: NDArray[np.float32] = self.read(count, "float32", always_2d=True)
        self._place = first + len(channels)
        if (missing := count - len(channels)) and (self.format != "MP3" or missing > MP3_SLACK_SAMPLES):
            raise AudioError(CUT)
        return channels


class _Source:
    """A file, an entry of an archive, or what a pipe gives."""

    def __init__(self, audio: str, *, piped: bool, thorough: bool = True) -> None:
        self.audio = audio
        self._decoded: Decoded | None = None
        self._path, offset = (audio, None) if piped else in_archive(audio)
        self._opener: Callable[[], BinaryIO] = (
            partial(io.BytesIO, run_pipe(audio)) if piped else partial(_open_file, self._path)
        )
        with self._opener() as stream:
            size = stream.seek(0, os.SEEK_END)
            start, end = (0, size) if offset is None else archive_entry(stream, offset)
            if end > size:
                raise AudioError(CUT)
            self._parts = find_parts(stream, start, end, thorough=thorough)
        # A program that ended well has written all it had, whatever length it first announced.
        if not piped and any(part.is_cut for part in self._parts):
            raise AudioError(CUT)
        if not self._parts:
            raise AudioError(_EMPTY)
        self._is_file = not piped and offset is None

    def header(self) -> Header:
        if len(self._parts) == 1 and (header := self._parts[0].header):
            return header
        with self.open() as sound:
            if not sound.frames:
                raise AudioError(_EMPTY)
            if isinstance(sound, _Plain) and self._parts[0].format == "FLAC":
                sound.excerpt(sound.frames - 1, 1)
            return Header(sound.frames / sound.samplerate, sound.samplerate, sound.channels)

    @contextmanager
    def open(self) -> Iterator["_Plain | Decoded"]:
        if len(self._parts) == 1 and self._parts[0].is_plain and not self._decoded:
            with ExitStack() as stack:
                # Given a path, libsndfile reads the file itself, without a call into Python for each block.
                source = (
                    os.fsencode(self._path)
                    if self._is_file
                    else Window(stack.enter_context(self._opener()), self._parts[0])
                )
                try:
                    sound = stack.enter_context(_Plain(source))
                except soundfile.LibsndfileError:
                    sound = None
                if sound is not None and self._is_read_whole(sound):
                    yield sound
                    return
        # Imported late, since it loads FFmpeg.
        from orchestrator.corpus.ffmpeg import Decoded

        self._decoded = self._decoded or Decoded(self._opener, self._parts)
        yield self._decoded

    def _is_read_whole(self, sound: _Plain) -> bool:
        is_guess = self._parts[0].format != "MP3" and sound.subtype.startswith("MPEG")
        return 0 < sound.frames < _UNKNOWN_FRAMES and not is_guess


def _open_file(path: str) -> BinaryIO:
    stream = open(path, "rb")  # noqa: SIM115
    if not stream.seekable():
        stream.close()
        raise AudioError("the audio is a stream. Save it to a file.")
    # soundfile takes `.raw` at its word, and asks for the rate. FFmpeg may take bare samples for MP3.
    suffix = path[-4:].lower()
    if suffix == ".raw" or (suffix == ".pcm" and not stream.peek().startswith((b"RIFF", b"NIST_1A"))):
        stream.close()
        raise AudioError(
            "raw audio does not tell its rate or encoding. Convert it to WAV, as a pipe in wav.scp such as "
            "`sox -t raw -r 16000 -e signed -b 16 -c 1 FILE -t wav - |` does."
        )
    return stream


@contextmanager
def _naming(audio: str | Path, subject: str) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        problem = f"the audio is cut short or damaged ({error.error_string.rstrip('.')}). Copy it again."
    except OSError as error:
        problem = f"cannot read the audio: {error.strerror}."
    except (AudioError, PipeError) as error:
        problem = str(error)
    else:
        return
    raise InputError(audio, None, subject + problem) from None


class AudioReader:
    """Keeps the last recording, so that its segments run its pipe once, and decode it once."""

    def __init__(self, channel: int | None = None) -> None:
        """Without a `channel`, or with Kaldi's -1, the channels are averaged."""
        self._channel = None if channel == -1 else channel
        self._last: _Source | None = None

    def read(self, utterance: Utterance) -> Audio:
        if (audio := utterance.audio) is None:
            raise InputError(utterance.id, None, "the utterance has no audio. Add it to wav.scp.")
        with _naming(audio, f"utterance {utterance.id}: "):
            with self._source(audio).open() as sound:
                rate, (start, end) = sound.samplerate, utterance.segment or (0, -1)
                first = round(start * rate)
                channels = sound.excerpt(first, count := None if end == -1 else round(end * rate) - first)
                # The length may take a pass over the file, so it is asked for only at the end.
                reaches_end = utterance.segment and len(channels) < (count or 1)
                if reaches_end and (fault := segment_fault((start, end), sound.frames / rate)):
                    raise AudioError(fault)
            return Audio(self._mono(channels, utterance.channel), rate)

    def probe(self, audio: str) -> Header:
        """Decodes no more than it takes to know the length and to tell a cut file."""
        return self._probe(audio, piped=is_pipe(audio))

    def probe_file(self, path: str | Path) -> Header:
        """Runs nothing, whatever the name ends in."""
        return self._probe(str(path), piped=False)

    def _probe(self, audio: str, *, piped: bool) -> Header:
        with _naming(audio, ""):
            try:
                return _Source(audio, piped=piped, thorough=False).header()
            except soundfile.LibsndfileError:
                # Seeking in FLAC may fail at a joint too.
                return _Source(audio, piped=piped).header()

    def blocks(self, path: Path, seconds: float) -> Iterator[Audio]:
        """A file of any length, so much at a time."""
        with _naming(path, ""):
            yield from self._blocks(_Source(str(path), piped=False), seconds)

    def blocks_of(self, utterance: Utterance, seconds: float) -> Iterator[Audio]:
        """What `read` gives, so much at a time."""
        assert utterance.audio
        with _naming(utterance.audio, f"utterance {utterance.id}: "):
            source = self._source(utterance.audio)
            yield from self._blocks(source, seconds, utterance.segment, utterance.channel)

    def _source(self, audio: str) -> _Source:
        if not self._last or self._last.audio != audio:
            self._last = _Source(audio, piped=is_pipe(audio))
        return self._last

    def _blocks(
        self,
        source: _Source,
        seconds: float,
        segment: tuple[float, float] | None = None,
        channel: int | None = None,
    ) -> Iterator[Audio]:
        with source.open() as sound:
            rate, (start, end) = sound.samplerate, segment or (0, -1)
            first, last = round(start * rate), _UNKNOWN_FRAMES if end == -1 else round(end * rate)
            while first < last and len(
                channels := sound.excerpt(first, min(round(seconds * rate), last - first))
            ):
                first += len(channels)
                yield Audio(self._mono(channels, channel), rate)
            stops_short = segment and first < (round(start * rate) + 1 if end == -1 else last)
            if stops_short and (fault := segment_fault((start, end), sound.frames / rate)):
                raise AudioError(fault)

    def _mono(self, channels: NDArray[np.float32], own: int | None = None) -> NDArray[np.float32]:
        channel = self._channel if own is None else own
        if fault := channel_fault(channel, channels.shape[1]):
            raise AudioError(fault)
        samples = channels.mean(axis=1) if channel is None else channels[:, channel]
        if not np.isfinite(samples).all():
            raise AudioError("the audio holds NaN or infinity. Replace it, or remove the utterance.")
        return np.multiply(samples, _FULL_SCALE, dtype=np.float32)


def blocks_of_samples(samples: NDArray[Any], rate: float, seconds: float) -> Iterator[Audio]:
    """As `AudioReader.blocks`, from an array."""
    samples = np.asarray(samples)
    if samples.ndim != 1 or not (samples.dtype == np.int16 or samples.dtype.kind == "f"):
        raise KorchError(
            f"the samples are {samples.dtype} {samples.shape}. Give one channel, of int16 or of floats."
        )
    if not 1 <= rate < math.inf:
        raise KorchError(f"the rate is {rate}. Give the samples in a second, such as 16000.")
    scale, size = 1 if samples.dtype == np.int16 else _FULL_SCALE, round(seconds * rate)
    for start in range(0, len(samples), size):
        block = np.multiply(samples[start : start + size], scale, dtype=np.float32)
        if not np.abs(block).max() <= _MOST_OVERDRIVE * _FULL_SCALE:
            raise KorchError(
                "the samples hold NaN, or values far beyond 1. Scale floats to between -1 and 1."
            )
        yield Audio(block, rate)


def rate_and_channels(audio: str) -> tuple[int, int] | None:
    """None for a file that cannot be read, which the check of the audio reports."""
    with suppress(InputError), _naming(audio, ""):
        source = _Source(audio, piped=is_pipe(audio), thorough=False)
        with source.open() as sound:
            return sound.samplerate, sound.channels
    return None


def suitable_rate(utterances: Sequence[Utterance]) -> float:
    """The median rate of a few recordings, within the range that speech needs."""
    sample = {
        each.audio for each in sample_of(utterances, _RATES_SAMPLED) if each.audio and not each.features
    }
    rates = [rate for rate, _ in filter(None, map(rate_and_channels, sample))]
    return float(np.clip(median_high(rates or [_WIDE_BAND]), _NARROW_BAND, _WIDE_BAND))


def estimate_total_seconds(utterances: Sequence[Utterance], sampled: int) -> float:
    return sampled_sum(estimate_seconds, utterances, sampled)


def estimate_seconds(utterance: Utterance) -> float:
    """A duration from the segment or a header, or else a guess. It runs no pipe and reports no fault."""
    start, end = utterance.segment or (0, -1)
    if end != -1:
        return end - start
    guess = 0.0
    audio = utterance.audio or ""
    for path in audio_files(audio) if audio else []:
        with suppress(InputError):
            return max(AudioReader().probe_file(path if is_pipe(audio) else audio).seconds - start, 0.0)
        if path.exists():
            # The last file in a pipe is the likeliest to be the audio, and not the program.
            guess = path.stat().st_size / _GUESSED_BYTES_PER_SECOND
    return guess or _GUESSED_SECONDS


def segment_fault(segment: tuple[float, float], seconds: float) -> str | None:
    start, end = segment
    if start < seconds and end <= seconds + MAX_OVERSHOOT_SECONDS:
        return None
    return (
        f"the segment from {start:g} to {end:g} s lies outside the recording, "
        f"which lasts {seconds:.2f} s. Correct its times."
    )


def channel_fault(channel: int | None, channels: int) -> str | None:
    if channel is None or channel < channels:
        return None
    return (
        f"the audio has no channel {channel}, counting from 0. "
        "Change the utterance's channel, or --channel in the feature config."
    )
