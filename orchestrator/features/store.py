"""A set's features as a whole: joining the shards, and reading utterances back."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.base.files import atomic_writer
from orchestrator.errors import DamagedFileError, InputError, KorchError
from orchestrator.features import layout
from orchestrator.features.cmvn import VARIANCE_ROWS, Cmvn, Moments, subtract_sliding_mean, variances_by_mode
from orchestrator.features.index import SetIndex, ShardIndex, StoredSetIndex
from orchestrator.features.layout import write_scp_files
from orchestrator.kaldi.matrix import decode_into, encode_matrix, write_entry
from orchestrator.kaldi.table import write_speaker_tables, write_table

# A dimension that varies less than this is constant but for rounding, which scaling would blow up.
_CONSTANT_VARIANCE = 1e-10


def gather(directory: Path, shards: int) -> list[Path]:
    """Join shards 0 to `shards` - 1 without reading their features. Returns the files that can be moved."""
    joined = _join([ShardIndex.read(directory / layout.shard_index(shard)) for shard in range(shards)])
    speakers = sorted(set(joined.speakers))
    number_of = {speaker: number for number, speaker in enumerate(speakers)}
    speaker_numbers = np.array([number_of[speaker] for speaker in joined.speakers], np.intp)
    by_utterance = Moments(joined.entries["frames"], joined.means, joined.variances)
    by_speaker = by_utterance.pooled(speaker_numbers, len(speakers))
    with atomic_writer(directory / layout.CMVN_ARCHIVE) as stream:
        cmvn_offsets = [
            write_entry(stream, speaker, encode_matrix(by_speaker.as_kaldi_stats(number)))
            for number, speaker in enumerate(speakers)
        ]
    index = SetIndex(
        ids=joined.ids,
        source_ids=joined.source_ids,
        archives=joined.archives,
        parts=joined.parts,
        entries=joined.entries,
        speaker_numbers=speaker_numbers,
        speakers=speakers,
        speaker_means=by_speaker.means.astype(np.float32),
        cmvn_offsets=np.array(cmvn_offsets, np.int64),
        variances=variances_by_mode(by_utterance, by_speaker),
    )
    tables = [
        write_table(directory / "utt2num_frames", zip(joined.ids, joined.entries["frames"], strict=True)),
        *write_speaker_tables(directory, zip(joined.ids, joined.speakers, strict=True)),
    ]
    write_scp_files(directory, index)
    index.write(directory / layout.INDEX)
    for path in directory.iterdir():
        if (match := layout.SHARD_FILE.fullmatch(path.name)) and int(match["shard"]) >= shards:
            path.unlink()
    return [directory / layout.INDEX, directory / layout.CMVN_ARCHIVE, *tables]


class FeatureSet:
    """The utterances of a gathered directory, in the order of their ids.

    Each read opens and closes its archive. That costs microseconds, leaves nothing for threads to share, and
    unlike a mapping it neither grows with what is read nor dies of SIGBUS on a file that was cut.
    """

    def __init__(self, directory: Path, cmvn: Cmvn) -> None:
        self._directory = os.path.abspath(directory)
        self._index = StoredSetIndex(directory / layout.INDEX)
        self._cmvn = cmvn
        self._variance = self._index.variances[VARIANCE_ROWS[cmvn]]
        self.dim: int = len(self._variance)

    # Each of these takes memory for the whole set, so a training job uses none.
    @cached_property
    def frames(self) -> NDArray[np.int64]:
        return self._index.entries.whole()["frames"].copy()

    @cached_property
    def ids(self) -> Sequence[str]:
        return self._named.ids

    @cached_property
    def source_ids(self) -> Sequence[str]:
        """The id of each utterance before speed perturbation."""
        return self._named.source_ids

    @cached_property
    def _named(self) -> SetIndex:
        return SetIndex.read(Path(self._directory, layout.INDEX), without=("archives", "parts", "speakers"))

    def __len__(self) -> int:
        return len(self._index.entries)

    def frames_of(self, position: int) -> int:
        return int(self._index.entries[position]["frames"])

    def __getitem__(self, position: int) -> NDArray[np.float32]:
        """A new [frames, dim] array."""
        features = np.empty((self.frames_of(position), self.dim), np.float32)
        self.read_into(position, features)
        return features

    def read_into(self, position: int, out: NDArray[np.float32]) -> None:
        """Fill [frames, dim] with the features, less the mean that `cmvn` names."""
        offset, size, checksum, frames = self._index.entries[position].item()
        if frames == 0:
            return
        archive, part = self._index.place(position)
        encoded = self._read_checked(position, archive, offset, size, checksum)
        decode_into(out, encoded, part, *(self._speaker_cmvn(position) if self._cmvn == "speaker" else ()))
        if self._cmvn == "utterance":
            out -= np.ones(frames, np.float32) @ out / frames  # several times faster than `mean`
        elif self._cmvn == "sliding":
            subtract_sliding_mean(out)

    def _speaker_cmvn(self, position: int) -> tuple[NDArray[np.float32], NDArray[np.float32] | None]:
        """What to subtract, and what to multiply by."""
        return self._index.speaker_mean(position), None

    def scale(self) -> NDArray[np.float32]:
        """[dim]: 1 / the standard deviation of all that `__getitem__` returns; 1 where it is constant."""
        variance = np.where(self._variance > _CONSTANT_VARIANCE, self._variance, 1)
        return np.asarray(1 / np.sqrt(variance), np.float32)

    def _read_checked(self, position: int, archive: str, offset: int, size: int, checksum: int) -> bytes:
        path = os.path.join(self._directory, archive)
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            problem = "it is missing"
        else:
            try:
                encoded = os.pread(descriptor, size, offset)
            finally:
                os.close(descriptor)
            if xxhash.xxh3_64_intdigest(encoded) == checksum:
                return encoded
            change = "are cut off" if len(encoded) < size else "have changed"
            problem = f"the features of {self.ids[position]} {change}"
        if os.path.isabs(archive):
            raise InputError(path, None, f"{problem}. Restore the file, or run again with stage=features.")
        raise DamagedFileError(path, problem)


def _join(shards: list[ShardIndex]) -> ShardIndex:
    """One index of all the shards, sorted by id."""
    ids = [key for shard in shards for key in shard.ids]
    order = sorted(range(len(ids)), key=ids.__getitem__)
    for first, second in pairwise(order):
        if ids[first] == ids[second]:
            raise KorchError(
                f"two utterances are named {ids[first]}. If the data already has copies at other speeds, "
                "turn speed perturbation off."
            )
    dim = _common_dim(shards)

    def strings(columns: Iterable[list[str]]) -> list[str]:
        joined = list(chain.from_iterable(columns))
        return [joined[row] for row in order]

    def statistics(blocks: Iterable[NDArray[np.float32]]) -> NDArray[np.float32]:
        # A shard without a single frame may not know the dimension.
        return np.concatenate([b if b.shape[1] else np.zeros((len(b), dim), b.dtype) for b in blocks])[order]

    return ShardIndex(
        ids=strings([ids]),
        source_ids=strings(shard.source_ids for shard in shards),
        archives=strings(shard.archives for shard in shards),
        parts=strings(shard.parts for shard in shards),
        entries=np.concatenate([shard.entries for shard in shards])[order],
        speakers=strings(shard.speakers for shard in shards),
        means=statistics(shard.means for shard in shards),
        variances=statistics(shard.variances for shard in shards),
    )


def _common_dim(shards: list[ShardIndex]) -> int:
    examples = {shard.means.shape[1]: shard.ids[0] for shard in shards if shard.means.shape[1]}
    if len(examples) > 1:
        found = " and ".join(f"{dim} for {key}" for dim, key in examples.items())
        raise KorchError(f"the features differ in dimension: {found}. Make all those in feats.scp alike.")
    return next(iter(examples), 0)
