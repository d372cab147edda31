"""Whether the transcripts can be those of their audio, as far as the lists tell."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from orchestrator.check.places import SoundPlaces, place_of
from orchestrator.corpus.problems import Problems
from orchestrator.corpus.utterance import Utterance

# A clip may have been transcribed twice. Past either of these, the list has been made wrongly.
_MOST_TRANSCRIPTS_OF_A_CLIP = 5
_MOST_SHARE_OF_A_LIST = 0.1
_MOST_EMPTY = 0.5


def check_shared_audio(utterances: Sequence[Utterance], problems: Problems) -> None:
    """Rows that give one stretch of audio different words."""
    clips = [rows for rows in _sharing(utterances) if len({each.words for each in rows}) > 1]
    if not clips:
        return
    places, sizes = SoundPlaces(), Counter(each.listed_in for each in utterances)
    others = Counter(each.listed_in for first, *rest in clips for each in rest if each.words != first.words)
    reported = set()
    for first, *rest in sorted(clips, key=len, reverse=True):
        differing = [each for each in rest if each.words != first.words]
        listing = differing[0].listed_in
        if listing in reported:
            continue
        is_many = len({each.words for each in differing}) >= _MOST_TRANSCRIPTS_OF_A_CLIP or (
            others[listing] > max(1, _MOST_SHARE_OF_A_LIST * sizes[listing])
        )
        if is_many:
            reported.add(listing)
            problem = (
                f"{others[listing]:,} of {sizes[listing]:,} utterances have the audio of another, with other "
                f"words, as {differing[0].id} has that of {first.id}: {first.features or first.audio}. "
                f"{_likely_cause(first)}"
            )
            problems.error("shared-file", *places.of_clip(differing[0]), problem)
            continue
        for each in differing:
            problem = f"{each.id} has the audio of {first.id}, with other words. {_likely_cause(first)}"
            problems.warn("shared-file", *places.of_clip(each), problem)


def _sharing(utterances: Sequence[Utterance]) -> list[list[Utterance]]:
    """The utterances of each sound that has several, as they are listed. Hashes keep a large corpus cheap."""
    ready_made = all(map(attrgetter("features"), utterances))
    sound = attrgetter("features") if ready_made else attrgetter("features", "audio", "segment", "channel")
    hashes = np.fromiter(map(hash, map(sound, utterances)), np.int64, len(utterances))
    ordered = np.sort(hashes)
    if not len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        return []
    rows = defaultdict(list)
    for place in np.flatnonzero(np.isin(hashes, repeated)).tolist():
        rows[sound(utterances[place])].append(utterances[place])
    return [sorted(own, key=lambda each: (each.line or 0, each.id)) for own in rows.values()]


def _likely_cause(utterance: Utterance) -> str:
    if utterance.features:
        return "Were the features made without a segments file? Make them again."
    if utterance.segment:
        return "Are the times or the channel wrong? Give each utterance its own."
    if utterance.listed_in and utterance.listed_in.name == "text":
        return "If they are parts of a recording, give their times in a segments file. Else correct wav.scp."
    return "If they are parts of a recording, give their times as start and end. Else correct the paths."


def check_mostly_empty(name: str, utterances: Sequence[Utterance], problems: Problems) -> None:
    empty = [each for each in utterances if not each.words]
    if len(empty) > _MOST_EMPTY * len(utterances):
        problem = (
            f"{len(empty):,} of the {name} set's {len(utterances):,} transcripts are empty. Are the words in "
            "another column, or yet to be written? Add them, or remove those utterances."
        )
        problems.error("mostly-empty", *min(map(place_of, empty), key=lambda place: place[1] or 0), problem)
