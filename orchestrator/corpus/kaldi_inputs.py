"""The lists in a Kaldi recipe that say where each speaker's statistics and each utterance's i-vectors are."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.data_dir import finder_for, read_matrix_list
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.sources import FileFinder
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError, KorchError


class Given(NamedTuple):
    statistics: dict[str, str]
    """By speaker. Empty if the data directory has no `cmvn.scp`, or the model has no use for it."""
    ivectors: dict[str, str]
    ivector_period: int


def read_statistics(data: Path, utterances: Sequence[Utterance]) -> dict[str, str]:
    if not (listing := data / "cmvn.scp").exists():
        return {}
    listed, speakers = read_matrix_list(listing, finder_for(data)), (each.speaker for each in utterances)
    listed.spell_like(each.speaker for each in utterances)
    return _select(listed, speakers, f"{listing} lacks the speaker", "Run steps/compute_cmvn_stats.sh.")


def read_given(data: Path, utterances: Sequence[Utterance], ivector_dirs: Sequence[Path], cmvn: str) -> Given:
    statistics = read_statistics(data, utterances) if cmvn == "speaker" else {}
    if not ivector_dirs:
        return Given(statistics, {}, 0)
    # Sets can have ids in common, so a directory that covers the whole set comes before a mix of several.
    lists = [read_matrix_list(each / "ivector_online.scp", _finder(each)) for each in ivector_dirs]
    for listed in lists:
        listed.spell_like(each.id for each in utterances)
    whole = [each for each in lists if all(utterance.id in each for utterance in utterances)]
    found = {key: place for each in reversed(whole or lists) for key, place in each.items()}
    periods = {_read_period(each / "ivector_period") for each in ivector_dirs}
    if len(periods) > 1:
        raise KorchError(
            "the directories of online_ivector_dir differ in ivector_period. Extract them alike."
        )
    fault = f"{data}: there are no i-vectors for"
    advice = "Add their directory to online_ivector_dir, after a comma."
    return Given(statistics, _select(found, (each.id for each in utterances), fault, advice), periods.pop())


def _finder(directory: Path) -> FileFinder:
    return FileFinder([Path(), directory, *directory.absolute().parents[:3]])


def _select(found: Mapping[str, str], keys: Iterable[str], fault: str, advice: str) -> dict[str, str]:
    wanted = dict.fromkeys(keys)
    if missing := [key for key in wanted if key not in found]:
        others = f" and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise KorchError(f"{fault} {missing[0]}{others}. {advice}")
    return {key: found[key] for key in wanted}


def _read_period(path: Path) -> int:
    text = " ".join(line for _, line in read_lines(path))
    if not text.isdecimal() or not 0 < int(text) < 10**6:
        raise InputError(path, None, "it should hold the number of frames for each i-vector, such as 10.")
    return int(text)
