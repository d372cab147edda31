"""The names of the files in a feature directory."""

import re

INDEX = "index.npz"
CMVN_ARCHIVE = "cmvn.ark"
SHARD_FILE = re.compile(r"(?:feats|index)\.(?P<shard>[0-9]+)\.(?:ark|npz)")


def shard_archive(shard: int) -> str:
    return f"feats.{shard}.ark"


def shard_index(shard: int) -> str:
    return f"index.{shard}.npz"
