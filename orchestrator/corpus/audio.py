"""Audio from files and pipes, in any format that libsndfile reads."""

import io
import os
import re
import struct
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import NDArray

from orchestrator.corpus.sources import audio_files, is_pipe
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

# As Kaldi's extract-segments allows.
MAX_OVERSHOOT_SECONDS = 0.5

_FULL_SCALE = 32768
# A program that streams a WAV file cannot know its length, and writes 0 or a number near 2 or 4 GiB.
_STREAMED_WAV_BYTES = 0x7FFF0000
_UNKNOWN_FRAMES = 2**63 - 1
_SPHERE_HEADER_BYTES = 1024
_STDERR_LINES = 5
_GUESSED_BYTES_PER_SECOND = 16_000
_GUESSED_SECONDS = 10.0
_CUT = "the audio is cut short. Copy the file again."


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


class _AudioError(Exception):
    """The cause and the fix, still without the place."""


class AudioReader:
    """Keeps the output of the last pipe, so that the segments of a recording run its command once."""

    def __init__(self, channel: int | None = None) -> None:
        """Without a `channel`, the channels are averaged."""
        self._channel = channel
        self._last_pipe = ("", b"")

    def read(self, utterance: Utterance) -> Audio:
        if utterance.audio is None:
            raise InputError(utterance.id, None, "the utterance has no audio. Add it to wav.scp.")
        try:
            with self._open(utterance.audio) as sound:
                return Audio(self._mono(_read_segment(sound, utterance.segment)), sound.samplerate)
        except soundfile.LibsndfileError as error:
            problem = (
                f"cannot decode the audio ({error.error_string.rstrip('.')}). "
                "Copy it again, or convert it to WAV, FLAC, Ogg or MP3."
            )
        except OSError as error:
            problem = f"cannot read the audio: {error.strerror}."
        except _AudioError as error:
            problem = str(error)
        raise InputError(utterance.audio, None, f"utterance {utterance.id}: {problem}")

    @contextmanager
    def _open(self, audio: str) -> Iterator[soundfile.SoundFile]:
        if is_pipe(audio) and self._last_pipe[0] != audio:
            self._last_pipe = (audio, _run_pipe(audio))
        with io.BytesIO(self._last_pipe[1]) if is_pipe(audio) else open(audio, "rb") as stream:
            size = stream.seek(0, os.SEEK_END)
            if size == 0:
                raise _AudioError("the audio is empty. Replace it, or remove the utterance.")
            repaired = _check_wav_length(stream, size, streamed=is_pipe(audio))
            # Given a path, libsndfile reads the file itself, without a call into Python for each block.
            source = repaired or (stream if is_pipe(audio) else os.fsencode(audio))
            stream.seek(0)
            with soundfile.SoundFile(source) as sound:
                _check_length(sound, stream)
                yield sound

    def _mono(self, channels: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._channel is not None and self._channel >= channels.shape[1]:
            raise _AudioError(
                f"the audio has no channel {self._channel}, counting from 0. "
                "Change --channel in the feature config."
            )
        samples = channels.mean(axis=1) if self._channel is None else channels[:, self._channel]
        if not np.isfinite(samples).all():
            raise _AudioError("the audio holds NaN or infinity. Replace it, or remove the utterance.")
        return np.multiply(samples, _FULL_SCALE, dtype=np.float32)


def estimate_seconds(utterance: Utterance) -> float:
    """A duration from the segment or a header, or else a guess. It runs no pipe and reports no fault."""
    start, end = utterance.segment or (0, -1)
    if end != -1:
        return end - start
    guess = 0.0
    for path in audio_files(utterance.audio) if utterance.audio else []:
        try:
            if (header := soundfile.info(os.fsencode(path))).frames != _UNKNOWN_FRAMES:
                return max(float(header.duration) - start, 0.0)
        except soundfile.LibsndfileError:
            pass
        if path.exists():
            # The last file in a pipe is the likeliest to be the audio, and not the program.
            guess = path.stat().st_size / _GUESSED_BYTES_PER_SECOND
    return guess or _GUESSED_SECONDS


def _run_pipe(pipe: str) -> bytes:
    command = ["bash", "-o", "pipefail", "-c", pipe.removesuffix("|")]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if result.returncode != 0:
        stderr = result.stderr.decode(errors="replace").strip().splitlines()[-_STDERR_LINES:]
        summary = f"the command failed with status {result.returncode}. Correct it in wav.scp."
        raise _AudioError("\n  ".join([summary, *stderr]))
    return result.stdout


def _check_wav_length(stream: BinaryIO, size: int, *, streamed: bool) -> BinaryIO | None:
    """libsndfile reads a cut WAV file as a shorter one, and one whose header says 0 as empty.

    This refuses the first, and returns a repaired copy of the second.
    """
    stream.seek(0)
    riff = stream.read(12)
    if riff[:4] != b"RIFF" or riff[8:] != b"WAVE":
        return None
    while len(chunk := stream.read(8)) == 8:
        name, declared = struct.unpack("<4sI", chunk)
        if name != b"data":
            stream.seek(declared + declared % 2, os.SEEK_CUR)
            continue
        start = stream.tell()
        present = size - start
        if present < declared < _STREAMED_WAV_BYTES and not streamed:
            raise _AudioError(_CUT)
        if declared == 0 and present:
            stream.seek(0)
            repaired = io.BytesIO(stream.read())
            repaired.getbuffer()[start - 4 : start] = struct.pack("<I", min(present, 0xFFFFFFFF))
            return repaired
        return None
    raise _AudioError(_CUT)


def _check_length(sound: soundfile.SoundFile, stream: BinaryIO) -> None:
    """Cuts in other formats that libsndfile passes over."""
    if sound.frames == _UNKNOWN_FRAMES:
        raise _AudioError("the audio is cut short, or does not give its length. Copy or encode it again.")
    if sound.format == "OGG" and "lacks an end-of-stream bit" in sound.extra_info:
        raise _AudioError(_CUT)
    if sound.format == "NIST":
        position = stream.tell()
        stream.seek(0)
        declared = re.search(rb"sample_count -i ([0-9]+)", stream.read(_SPHERE_HEADER_BYTES))
        stream.seek(position)
        # Some corpora count the samples of all channels together.
        if declared and int(declared[1]) > sound.frames * sound.channels:
            raise _AudioError(_CUT)


def _read_segment(sound: soundfile.SoundFile, segment: tuple[float, float] | None) -> NDArray[np.float32]:
    first, last = 0, sound.frames
    if segment:
        start, end = segment
        seconds = sound.frames / sound.samplerate
        if start >= seconds or end > seconds + MAX_OVERSHOOT_SECONDS:
            raise _AudioError(
                f"the segment from {start:g} to {end:g} s lies outside the recording, "
                f"which lasts {seconds:.2f} s. Correct it in segments."
            )
        first = round(start * sound.samplerate)
        if end != -1:
            last = min(round(end * sound.samplerate), last)
        sound.seek(first)
    channels: NDArray[np.float32] = sound.read(last - first, dtype="float32", always_2d=True)
    # An MP3 file need not state its length, and then libsndfile's figure is an estimate.
    if len(channels) < (last - first) * (0.9 if sound.format == "MP3" else 1):
        raise _AudioError(_CUT)
    return channels
