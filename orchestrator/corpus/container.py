"""Where the audio in a file begins and ends, and whether all of it is there.

Decoders read most cut files as shorter ones, and stop or stumble where files were joined with `cat`.
"""

import io
import os
import re
import struct
from typing import Any, BinaryIO, NamedTuple

CUT = "the audio is cut short. Copy the file again."
# Encoders differ by a frame or two in the length that they state.
MP3_SLACK_SAMPLES = 2 * 1152

# A program that streams a file cannot know its length, and writes 0 or a number near 2 or 4 GiB.
_STREAMED_BYTES = 0x7F000000
_HEAD_BYTES, _SCANNED_BYTES, _LONGEST_MARK_BYTES = 1024, 1 << 20, 64
_OGG_PAGE, _OGG_HEADER_BYTES = b"OggS\0", 27
_LONGEST_OGG_PAGE_BYTES = _OGG_HEADER_BYTES + 255 + 255 * 255
_ID3_HEADER_BYTES, _ID3V1_BYTES = 10, 128
_WAV_FORMAT = struct.Struct("<12x4sIHHIIHH")
_EBML, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ID3 = re.compile(rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0][\0-\x7f]{4}")
_XING = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{7,32}(?:Xing|Info)", re.DOTALL)
_FLAC = re.compile(rb"fLaC[\0\x80]\0\0\x22")
_FIRST_OGG_PAGE, _LATER_OGG_PAGE = re.compile(_OGG_PAGE + b"\x02"), re.compile(_OGG_PAGE + b"[\0\x04]")
# AIFF, RF64, Wave64 and AU, and where each states its size.
_SIZE_FIELDS = {b"FORM": ">4xI", b"RF64": "<20xQ", b"riff": "<16xQ", b".snd": ">8xI"}

# What other things stand in the place of audio, by their first bytes.
_NO_AUDIO = {
    b"version https://git-lfs": "this is a Git LFS pointer, and not the audio. Run `git lfs pull`.",
    b"\x1f\x8b\x08": "the file is compressed with gzip. Unpack it, or write `gunzip -c FILE |` in wav.scp.",
}


class AudioError(Exception):
    """The cause and the fix, still without the place."""


class Header(NamedTuple):
    seconds: float
    rate: int
    channels: int


class Part(NamedTuple):
    """One of the files that were joined, or else the only one."""

    start: int
    end: int
    is_cut: bool = False
    is_plain: bool = True
    """Its header gives its length, if libsndfile knows the format at all."""
    format: str = ""
    """Given only for FLAC, and for MP3 that states its length."""
    may_be_short: bool = False
    """An MP3 file with fewer bytes than it states. Some encoders count tags too, so decoding must tell."""
    header: Header | None = None
    """Given only for the commonest WAV, so that a million files are checked without a decoder."""


class Window(io.RawIOBase):
    """A part of a stream, as a file of its own."""

    def __init__(self, stream: BinaryIO, part: Part) -> None:
        self._stream, self._start, self._size, self._place = stream, part.start, part.end - part.start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max((0, self._place, self._size)[whence] + offset, 0)
        return self._place

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._place)
        content = _read(self._stream, self._start + self._place, count) if count > 0 else b""
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)


def find_parts(stream: BinaryIO, start: int, end: int, *, thorough: bool) -> list[Part]:
    """Unless `thorough`, a FLAC file is searched for a joint only if it is larger than its header allows."""
    parts = []
    while start < end:
        head = _read(stream, start, _HEAD_BYTES)
        if _ID3.match(head):
            start += _ID3_HEADER_BYTES + sum(byte << 7 * (3 - k) for k, byte in enumerate(head[6:10]))
            if start > end:
                parts.append(Part(end, end, is_cut=True))
            continue
        if head.startswith(b"RIFF") and head[8:12] == b"WAVE":
            part = _wav(stream, head, start, end)
        elif _FLAC.match(head):
            part = _flac(stream, head, start, end, thorough)
        elif head.startswith(_OGG_PAGE):
            part = _ogg(stream, start, end)
        elif head.startswith(b"NIST_1A"):
            part = Part(start, end, is_cut=end - start < _least_sphere_bytes(head))
        elif head[4:8] == b"ftyp":
            part = _mp4(stream, start, end)
        elif head.startswith(_EBML):
            part = _matroska(stream, head, start, end)
        elif field := _SIZE_FIELDS.get(head[:4]):
            (stated,) = struct.unpack_from(field, head.ljust(_HEAD_BYTES))
            part = Part(start, end, is_cut=end - start < stated < _STREAMED_BYTES)
        elif head.lstrip(b"\0").startswith(b"\xff"):
            part = _mp3(stream, head, start, end)
        elif parts and end - start <= _ID3V1_BYTES:
            break
        elif advice := next((_NO_AUDIO[mark] for mark in _NO_AUDIO if head.startswith(mark)), None):
            raise AudioError(advice)
        else:
            part = Part(start, end)
        parts.append(part)
        start = part.end
    return parts


def archive_entry(stream: BinaryIO, offset: int) -> tuple[int, int]:
    """Its start and end. Kaldi stores WAV, and kaldiio also any audio file, after its size."""
    head = _read(stream, offset, _LONGEST_MARK_BYTES).ljust(_LONGEST_MARK_BYTES, b"\0")
    if head.startswith(b"RIFF"):
        return offset, offset + 8 + int.from_bytes(head[4:8], "little")
    if head.startswith(b"AUDIO"):
        start = offset + 6 + head[5]
        return start, start + int.from_bytes(head[6 : 6 + head[5]], "little")
    raise AudioError(f"no audio begins at byte {offset} of the archive. Write the archive and wav.scp again.")


def _read(stream: BinaryIO, place: int, count: int) -> bytes:
    stream.seek(place)
    return stream.read(count)


def _search(stream: BinaryIO, start: int, end: int, *marks: re.Pattern[bytes]) -> int:
    """Where the first of the marks is, or else `end`."""
    for place in range(start, end, _SCANNED_BYTES):
        block = _read(stream, place, min(_SCANNED_BYTES + _LONGEST_MARK_BYTES, end - place))
        if found := [match.start() for mark in marks if (match := mark.search(block))]:
            return place + min(found)
    return end


def _wav(stream: BinaryIO, head: bytes, start: int, end: int) -> Part:
    following = start + 8 + int.from_bytes(head[4:8], "little")
    if following < end and _read(stream, following, 4) == b"RIFF":
        end = following
    name, size, coding, channels, rate, _, width, bits = _WAV_FORMAT.unpack_from(head.ljust(_HEAD_BYTES))
    is_common = (name, size, coding, width, bits) == (b"fmt ", 16, 1, 2 * channels, 16) and channels in (1, 2)
    place = start + len(b"RIFFsizeWAVE")
    while (place := place + 8) <= end:
        name, stated = struct.unpack("<4sI", _read(stream, place - 8, 8))
        if name == b"data" and is_common and 0 < rate < 2**31 and width <= stated <= end - place:
            return Part(start, end, header=Header(stated // width / rate, rate, channels))
        if name == b"data":
            return Part(start, end, is_cut=end - place < stated < _STREAMED_BYTES)
        place += stated + stated % 2
    return Part(start, end, is_cut=True)


def _flac(stream: BinaryIO, head: bytes, start: int, end: int, thorough: bool) -> Part:
    block, frame_bytes = int.from_bytes(head[8:10]), int.from_bytes(head[15:18])
    samples = int.from_bytes(head[21:26]) % 2**36
    if thorough or end - start > -(-samples // max(block, 1)) * frame_bytes:
        end = _search(stream, start + 1, end, _FLAC)
    return Part(start, end, is_plain=samples > 0, format="FLAC")


def _ogg(stream: BinaryIO, start: int, end: int) -> Part:
    # The streams of one file, such as sound and picture, have their first pages together.
    end = _search(stream, _search(stream, start, end, _LATER_OGG_PAGE), end, _FIRST_OGG_PAGE)
    size = min(end - start, _LONGEST_OGG_PAGE_BYTES)
    tail = _read(stream, end - size, size)
    page = tail[tail.rfind(_OGG_PAGE) :]
    # The header ends with a count of segments. A byte for the size of each follows, and then the segments.
    body = _OGG_HEADER_BYTES + sum(page[_OGG_HEADER_BYTES - 1 : _OGG_HEADER_BYTES])
    return Part(start, end, is_cut=len(page) < body + sum(page[_OGG_HEADER_BYTES:body]))


def _least_sphere_bytes(head: bytes) -> int:
    if b"embedded-" in head or b"shortpack" in head:
        raise AudioError(
            "the audio is SPHERE, compressed with shorten, which needs a pipe. "
            "Write `sph2pipe -f wav FILE |` in wav.scp, or convert the file with that command."
        )
    count, width = (re.search(name + rb" -i ([0-9]+)", head) for name in (b"sample_count", b"sample_n_bytes"))
    # Not multiplied by the channels, because some corpora count the samples of all of them together.
    return _HEAD_BYTES + int(count[1]) * int(width[1]) if count and width else 0


def _mp4(stream: BinaryIO, start: int, end: int) -> Part:
    place, size, name = start, 8, b""
    while place + 8 <= end and size >= 8:
        size, name, long_size = struct.unpack(">I4sQ", _read(stream, place, 16).ljust(16, b"\0"))
        if name == b"ftyp" and place > start:
            return Part(start, place, is_plain=False)
        place += (size := long_size if size == 1 else size)
    return Part(start, end, is_cut=place > end and name in (b"mdat", b"moov", b"moof"), is_plain=False)


def _matroska(stream: BinaryIO, head: bytes, start: int, end: int) -> Part:
    # The first bit that is set gives the width of the size. All ones stand for an unknown one.
    field = head.partition(_MATROSKA_SEGMENT)[2].ljust(9, b"\0")
    width = 9 - field[0].bit_length()
    size = int.from_bytes(field[:width]) % 2 ** (7 * width)
    if size == 2 ** (7 * width) - 1:
        return Part(start, _search(stream, start + 1, end, re.compile(re.escape(head[:12]))), is_plain=False)
    stated = start + head.find(_MATROSKA_SEGMENT) + len(_MATROSKA_SEGMENT) + width + size
    is_joined = stated < end and _read(stream, stated, len(_EBML)) == _EBML
    return Part(start, stated if is_joined else end, is_cut=stated > end, is_plain=False)


def _mp3(stream: BinaryIO, head: bytes, start: int, end: int) -> Part:
    """Without a Xing header that fits the file, libsndfile guesses the length and reads no further."""
    stated = 0
    if mark := _XING.match(head):
        # Flags follow, and then the counts of frames and of bytes, if the two lowest flags are set.
        flags, _, stated = struct.unpack_from(">III", head.ljust(_HEAD_BYTES), mark.end())
        if flags & 3 != 3:
            stated = end + 1
        elif end - start - stated in (0, _ID3V1_BYTES):
            return Part(start, end, format="MP3")
    end = _search(stream, start + len(head) - len(head.lstrip(b"\0")) + 1, end, _ID3, _XING)
    return Part(start, end, is_plain=False, may_be_short=end - start < stated)
