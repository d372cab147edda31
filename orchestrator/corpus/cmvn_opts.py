"""`cmvn_opts`: the options of apply-cmvn that a Kaldi directory was made with, as korch's options."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orchestrator.corpus.lines import read_lines
from orchestrator.errors import KorchError

CMVN_OPTS = "cmvn_opts"
# Kaldi's scripts cannot be told to take each utterance's mean. apply-cmvn stops at this, rather than take
# the speaker's.
PER_UTTERANCE = "--per-utterance=true"
# An option of apply-cmvn-sliding, at which apply-cmvn stops too.
SLIDING = "--center=true"
_OTHER_MEANS = {PER_UTTERANCE: "utterance", SLIDING: "sliding"}


def parse_cmvn_opts(words: Iterable[str], source: str | Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for word in sorted(words, key=_OTHER_MEANS.__contains__):
        if word in _OTHER_MEANS:
            values["cmvn"] = _OTHER_MEANS[word]
        elif match := re.fullmatch(r"--norm[-_](means|vars)(?:=(true|false))?", word):
            on = match[2] != "false"
            values |= {"norm_vars": on} if match[1] == "vars" else {"cmvn": "speaker" if on else "none"}
        else:
            raise KorchError(f"{word} in {source} is not supported. Give --norm-means or --norm-vars.")
    return values


def read_cmvn_opts(directory: Path) -> dict[str, Any]:
    """What the file states. Empty if there is none."""
    path = directory / CMVN_OPTS
    lines = read_lines(path) if path.exists() else ()
    return parse_cmvn_opts((word for _, line in lines for word in line.split()), path)


def cmvn_of_model(model: Path) -> dict[str, Any]:
    """Both options, since what its file leaves out was at Kaldi's default. Empty if it has no such file."""
    if not (model.parent / CMVN_OPTS).exists():
        return {}
    return {"cmvn": "speaker", "norm_vars": False, **read_cmvn_opts(model.parent)}


def format_cmvn_opts(cmvn: str, norm_vars: bool) -> str:
    if cmvn == "sliding":
        return f"--norm-vars=false {SLIDING}"
    words = f"--norm-means={cmvn != 'none'} --norm-vars={norm_vars}".lower()
    return f"{words} {PER_UTTERANCE}" if cmvn == "utterance" else words
