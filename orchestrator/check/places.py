"""Where in the user's lists an utterance stands."""

from functools import cache
from pathlib import Path

from orchestrator.corpus.problems import Problems
from orchestrator.corpus.table import Table, read_table
from orchestrator.corpus.utterance import Utterance

Place = tuple[str | Path, int | None]


def place_of(utterance: Utterance) -> Place:
    """That of its transcript. A recipe may make utterances that no list has."""
    return utterance.listed_in or utterance.audio or utterance.id, utterance.line


class SoundPlaces:
    """A Kaldi directory has the audio in other lists than the text. They are read again only for a fault."""

    def __init__(self) -> None:
        self._read = cache(self._read_list)

    def of_clip(self, utterance: Utterance) -> Place:
        names = ["feats.scp"] if utterance.features else ["segments", "wav.scp"]
        for name in names:
            if table := self._beside(utterance, name):
                return table.path, table.line_of(utterance.id)
        return place_of(utterance)

    def of_recording(self, utterance: Utterance) -> Place:
        segments, recordings = self._beside(utterance, "segments"), self._beside(utterance, "wav.scp")
        if segments and recordings and utterance.id in segments and not utterance.features:
            return recordings.path, recordings.line_of(segments[utterance.id].split()[0])
        return self.of_clip(utterance)

    def _beside(self, utterance: Utterance, name: str) -> Table[str] | None:
        listing = utterance.listed_in
        return self._read(listing.with_name(name)) if listing and listing.name == "text" else None

    @staticmethod
    def _read_list(path: Path) -> Table[str] | None:
        return read_table(path, str, Problems()) if path.exists() else None
