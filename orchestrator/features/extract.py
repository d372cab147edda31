"""One shard of a set's features: an archive and its index."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from orchestrator.base.files import atomic_writer
from orchestrator.corpus.audio import AudioReader, estimate_total_seconds
from orchestrator.corpus.sources import PipeError, is_pipe, run_pipe
from orchestrator.corpus.utterance import Utterance, in_reading_order
from orchestrator.errors import InputError
from orchestrator.features import layout
from orchestrator.features.compute import Floats
from orchestrator.features.config import FeatureConfig
from orchestrator.features.index import ENTRY, ShardIndex
from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.matrix import (
    COLUMN_HEADER_BYTES,
    Matrix,
    MatrixError,
    compress_matrix,
    decode_matrix,
    encode_matrix,
    read_encoded,
    select_part,
    write_entry,
)

_ESTIMATE_SAMPLE = 200
# An utterance's key and header in the archive, and its lines in the indexes and tables.
_BOOKKEEPING_BYTES = 500
_FLOAT_BYTES = 4


class _Stored(NamedTuple):
    utterance: Utterance
    prefix: str
    location: MatrixLocation
    encoded: bytes
    matrix: Matrix


def write_shard(
    utterances: Sequence[Utterance],
    config: FeatureConfig,
    speeds: Sequence[float],
    directory: Path,
    shard: int,
) -> list[Path]:
    """Compute the features at each speed, or index ready-made ones where they are. Returns the files."""
    archive, index = directory / layout.shard_archive(shard), directory / layout.shard_index(shard)
    with atomic_writer(archive) as stream:
        contents = _build_index(_store(utterances, config, speeds, stream, archive.name))
    contents.write(index)
    return [archive, index]


def estimate_bytes(utterances: Sequence[Utterance], config: FeatureConfig, speeds: Sequence[float]) -> int:
    """The size of all shards together, from the headers of a sample of the audio."""
    from_audio = [each for each in utterances if not each.features]
    copies = len(from_audio) * len(speeds) + len(utterances) - len(from_audio)
    value_bytes, header_bytes = (1, COLUMN_HEADER_BYTES) if config.logarithmic else (_FLOAT_BYTES, 0)
    # With its mean and variance.
    copy_bytes = _BOOKKEEPING_BYTES + config.dim * (header_bytes + 2 * _FLOAT_BYTES)
    seconds = estimate_total_seconds(from_audio, _ESTIMATE_SAMPLE)
    frames = sum(seconds / speed for speed in speeds) / config.frame_shift_seconds
    return round(frames * config.dim * value_bytes + copies * copy_bytes)


def encode_features(matrix: Floats, config: FeatureConfig) -> bytes:
    """Energies with no logarithm span too many orders of magnitude to be compressed."""
    return compress_matrix(matrix) if config.logarithmic else encode_matrix(matrix)


def speed_prefix(speed: float) -> str:
    """As Kaldi's perturb_data_dir_speed_3way.sh names utterances and speakers."""
    return "" if speed == 1 else f"sp{float(speed)}-"


def _store(
    utterances: Sequence[Utterance],
    config: FeatureConfig,
    speeds: Sequence[float],
    stream: BinaryIO,
    name: str,
) -> Iterator[_Stored]:
    def keep(utterance: Utterance, prefix: str, encoded: bytes) -> _Stored:
        offset = write_entry(stream, prefix + utterance.id, encoded)
        # The statistics are those of what is read back.
        return _Stored(utterance, prefix, MatrixLocation(name, offset), encoded, decode_matrix(encoded))

    reader = AudioReader(int(config["channel"]))
    computer = config.computer()
    for utterance in in_reading_order(utterances):
        if utterance.features:
            ready = _read_ready_made(utterance, MatrixLocation.parse(utterance.features))
            # Training reads in random order, so what a pipe gives is kept.
            yield keep(utterance, "", encode_matrix(ready.matrix)) if is_pipe(ready.location.path) else ready
            continue
        audio = reader.read(utterance)
        for speed in dict.fromkeys(speeds):
            prefix = speed_prefix(speed)
            matrix = computer.compute(audio.resampled(config.sample_rate, speed), prefix + utterance.id)
            yield keep(utterance, prefix, encode_features(matrix, config))


def matrix_shape(place: str, utterance: Utterance) -> tuple[int, ...]:
    return read_matrix(place, utterance).shape


def read_matrix(place: str, utterance: Utterance) -> Matrix:
    owner = f"utterance {utterance.id}"
    return read_located(MatrixLocation.parse(place), owner, "Make the features again.")[1]


def read_located(location: MatrixLocation, owner: str, advice: str) -> tuple[bytes, Matrix]:
    """A matrix in one of the user's archives: its bytes, and the part of it that `location` names."""
    piped = is_pipe(location.path)
    try:
        with io.BytesIO(run_pipe(location.path)) if piped else open(location.path, "rb") as stream:
            stream.seek(location.offset)
            encoded = read_encoded(stream)
        return encoded, select_part(decode_matrix(encoded), location.part)
    except PipeError as error:
        raise InputError(location.path, None, f"{owner}: {error}") from None
    except (MatrixError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            location.path, None, f"{owner}, at byte {location.offset}: {cause}. {advice}"
        ) from None


def _read_ready_made(utterance: Utterance, location: MatrixLocation) -> _Stored:
    if not is_pipe(location.path):
        location = location._replace(path=str(Path(location.path).absolute()))
    advice = "Make the features again, or remove feats.scp to compute them from the audio."
    return _Stored(utterance, "", location, *read_located(location, f"utterance {utterance.id}", advice))


def _build_index(stored: Iterator[_Stored]) -> ShardIndex:
    ids, source_ids, speakers, locations, entries = [], [], [], [], []
    moments = {}
    dim = 0
    for row, (utterance, prefix, location, encoded, matrix) in enumerate(stored):
        ids.append(prefix + utterance.id)
        source_ids.append(utterance.id)
        speakers.append(prefix + utterance.speaker)
        locations.append(location)
        entries.append((location.offset, len(encoded), xxhash.xxh3_64_intdigest(encoded), len(matrix)))
        dim = dim or matrix.shape[1]
        if len(matrix):
            _check_values(utterance, matrix, dim)
            moments[row] = _mean_and_variance(matrix)
    means, variances = np.zeros((2, len(ids), dim), np.float32)
    for row, (mean, variance) in moments.items():
        means[row], variances[row] = mean, variance
    return ShardIndex(
        ids=ids,
        source_ids=source_ids,
        archives=[location.path for location in locations],
        parts=[location.part for location in locations],
        entries=np.array(entries, ENTRY),
        speakers=speakers,
        means=means,
        variances=variances,
    )


def _mean_and_variance(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """einsum takes half the time of `mean` and `var`."""
    centred = matrix.astype(np.float64)
    mean = np.einsum("ij->j", centred) / len(matrix)
    centred -= mean
    return mean, np.einsum("ij,ij->j", centred, centred) / len(matrix)


def _check_values(utterance: Utterance, matrix: Matrix, dim: int) -> None:
    if matrix.shape[1] != dim:
        problem = f"has features of dimension {matrix.shape[1]}, and others have {dim}. Make them all alike."
    elif not np.isfinite(matrix).all():
        problem = "has NaN or infinity in its features. Make them again, or remove the utterance."
    else:
        return
    raise InputError(utterance.features or utterance.audio or "", None, f"utterance {utterance.id} {problem}")
