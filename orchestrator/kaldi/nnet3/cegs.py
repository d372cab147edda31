"""Streams an archive of chain examples. Finding an example's bytes is cheap, and parsing comes later."""

import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from orchestrator.errors import InputError
from orchestrator.kaldi.matrix import Matrix, MatrixError, decode_matrix
from orchestrator.kaldi.nnet3.acceptors import Acceptor, parse_compact_acceptor
from orchestrator.kaldi.nnet3.nodes import INPUT, IVECTOR, OUTPUT
from orchestrator.kaldi.stream import BINARY_MARK, FormatError, Reader

_START = re.compile(rb"(\S+) (\0B)<Nnet3ChainEg> ")
_END = b"</Nnet3ChainEg> "
_SIZES = [re.compile(tag + rb" \x04(....)", re.S) for tag in (b"<NnetIo> input <I1V>", b"<FramesPerSeq>")]
_BLOCK_BYTES, _LARGEST_EXAMPLE_BYTES = 1 << 20, 1 << 26
_WHOLE_INDEX = 127


class Entry(NamedTuple):
    path: Path
    key: str
    input_frames: int
    output_frames: int
    content: bytes


class Example(NamedTuple):
    features: Matrix
    first_input: int
    """The time of the first row of `features`, where the first output is at 0."""
    ivector: Matrix | None
    subsampling: int | None
    """None if there is only one output frame."""
    weight: float
    frame_weights: NDArray[np.float32]
    """On the derivative of each output frame."""
    numerator: Acceptor


def read_entries(path: Path) -> Iterator[Entry]:
    rest, count = b"", 0
    with path.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            *whole, rest = (rest + block).split(_END)
            for content in whole:
                count += 1
                start, (inputs, outputs) = _START.match(content), (size.search(content) for size in _SIZES)
                if not (start and inputs and outputs):
                    raise _damaged(path, f"example {count:,} is not a chain example in binary form")
                sizes = (int.from_bytes(each[1], "little") for each in (inputs, outputs))
                key = start[1].decode(errors="replace")
                yield Entry(path, key, next(sizes), next(sizes), content[start.start(2) :])
            if len(rest) > _LARGEST_EXAMPLE_BYTES:
                raise _damaged(path, f"example {count + 1:,} has no end")
    if rest or not count:
        raise _damaged(path, f"it ends inside example {count + 1:,}" if rest else "it is empty")


def parse_example(entry: Entry, num_pdfs: int) -> Example:
    try:
        return _parse(Reader(entry.content), num_pdfs)
    except (FormatError, MatrixError) as error:
        raise _damaged(entry.path, f"in the example {entry.key}, {error}") from None


def _damaged(path: Path, cause: str) -> InputError:
    return InputError(path, None, f"korch cannot read these egs: {cause}. Make them again with --stage -3.")


def _parse(reader: Reader, num_pdfs: int) -> Example:
    reader.expect("<Nnet3ChainEg>")
    inputs = {}
    for _ in range(_tagged(reader, "<NumInputs>")):
        reader.expect("<NnetIo>")
        name, times = reader.token(), _times(reader)
        inputs[name] = times, decode_matrix(BINARY_MARK + reader.take_until(b"</NnetIo> "))
        if len(times) != len(inputs[name][1]) or times.step != 1:
            raise FormatError("the input's frames are not one run")
    if _tagged(reader, "<NumOutputs>") != 1 or not {INPUT} <= inputs.keys() <= {INPUT, IVECTOR}:
        raise FormatError("there are other inputs than input and ivector, or several outputs")
    reader.expect("<NnetChainSup>")
    reader.expect(OUTPUT)
    times = _times(reader)
    reader.expect("<Supervision>")
    reader.expect("<Weight>")
    weight = reader.real()
    if (_tagged(reader, "<NumSequences>"), _tagged(reader, "<FramesPerSeq>")) != (1, len(times)):
        raise FormatError("several chunks are merged")
    if (pdfs := _tagged(reader, "<LabelDim>")) != num_pdfs:
        raise FormatError(f"the tree has {pdfs} pdfs, and the model's has {num_pdfs}")
    # Egs from before 2018 have no such tag.
    if reader.peek() == "<End2End>" and reader.token() and reader.boolean():
        reader.expect("<Fsts>")
    if not (numerator := parse_compact_acceptor(reader)).fits(num_pdfs):
        raise FormatError("its graph is garbled")
    reader.take_until(b"</Supervision> ")
    frame_weights: NDArray[Any] = np.empty(0, np.float32)
    if (tag := reader.token()) == "<DW2>":
        frame_weights = reader.vector()
    elif tag == "<DW>":
        _, count = struct.unpack("<bI", reader.take(5))
        frame_weights = np.frombuffer(reader.take(count), np.uint8).astype(np.float32) / 255
    if len(frame_weights) not in (0, len(times)):
        raise FormatError("the weights do not fit the frames")
    return Example(
        inputs[INPUT][1],
        inputs[INPUT][0].start - times.start,
        inputs[IVECTOR][1] if IVECTOR in inputs else None,
        times.step if len(times) > 1 else None,
        weight,
        frame_weights if len(frame_weights) else np.ones(len(times), np.float32),
        numerator,
    )


def _tagged(reader: Reader, tag: str) -> int:
    reader.expect(tag)
    return reader.count()


def _times(reader: Reader) -> range:
    """Each index is a byte, its step in time from the one before. The first may need to be written whole."""
    count = _tagged(reader, "<I1V>")
    if (first := int.from_bytes(reader.take(1), signed=True)) == _WHOLE_INDEX:
        _, first, _ = (reader.integer() for _ in range(3))
    steps = set(reader.take(max(0, count - 1))) or {1}
    if not count or len(steps) > 1 or not 0 < (step := steps.pop()) < _WHOLE_INDEX:
        raise FormatError("the frames are not evenly spaced, or several chunks are merged")
    return range(first, first + count * step, step)
