"""What the columns of a list, or the keys of a manifest, are called; and the utterances of its rows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from orchestrator.corpus.data_dir import split_words
from orchestrator.corpus.formats.naming import Listing, as_id, id_of_file
from orchestrator.corpus.formats.times import Clip, Times, choose_channels, find_times, settle_segments
from orchestrator.corpus.lines import read_lines
from orchestrator.corpus.sources import FileFinder
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

# Beside these, a column `id` or `key` is often a row number, and a whole file keeps its name as its id.
_NAMING_AUDIO = "wav_filename audio_filepath path file_name filename audio"
# For each role, the names of its column. The first that a list has is taken.
NAMES = {
    "audio": f"{_NAMING_AUDIO} wav audio_file audio_filename audio_path wav_path wav_file file_path file id",
    "text": "transcript sentence text transcription txt wrd words text_filepath normalized_text",
    "speaker": "client_id speaker_id speaker spk_id speaker_name spk",
    "key": "utt_id utterance_id key id",
    "channel": "channel",
}
# In a manifest, these come first.
_NEMO_KEYS = ("audio_filepath", "audio_filename", "text", "speaker", "speaker_id")
# SpeechBrain's `$data_root/` and `{data_root}/`.
_PLACEHOLDER = re.compile(r"^(?:\$\w+|\$?\{\w+\})/")


class Columns(NamedTuple):
    """The place of each role in a row."""

    audio: int
    text: int
    speaker: int | None = None
    key: int | None = None
    channel: int | None = None
    times: Times | None = None
    has_text_files: bool = False

    @property
    def places(self) -> list[int]:
        return [each for each in (*self[:5], *(self.times.places if self.times else ())) if each is not None]


def find_roles(names: Sequence[str], *, is_manifest: bool = False) -> dict[str, int]:
    plain, roles = [re.sub(r"[\W_]", "", name.lower()) for name in names], {}
    for role, listed in NAMES.items():
        known = [*(name for name in _NEMO_KEYS if is_manifest and name in listed.split()), *listed.split()]
        if name := next((each for name in known if (each := name.replace("_", "")) in plain), None):
            roles[role] = plain.index(name)
    return roles


def find_columns(names: Sequence[str], *, is_manifest: bool = False) -> Columns | None:
    """None unless there is audio and text. Raises ValueError, with the cause and the fix."""
    roles = find_roles(names, is_manifest=is_manifest)
    if "audio" not in roles or "text" not in roles:
        return None
    audio = names[roles["audio"]]
    is_nemo = is_manifest and audio in _NEMO_KEYS
    times = find_times(names, is_nemo)
    if "key" in roles and (
        (is_nemo and (not times or times.is_nemo))
        or roles["key"] == roles["audio"]
        or (names[roles["key"]] in ("key", "id") and audio in (*_NAMING_AUDIO.split(), "id") and not times)
    ):
        del roles["key"]
    columns = Columns(**roles, times=times, has_text_files=names[roles["text"]] == "text_filepath")
    if twice := [names[place] for place in columns.places if names.count(names[place]) > 1]:
        raise ValueError(f"two columns are named {twice[0]}. Rename or remove one.")
    return columns


def lacking(names: Sequence[str], noun: str) -> str:
    """What to say where `find_columns` has found none."""
    role = "text" if "audio" in find_roles(names) else "audio"
    known = ", ".join(NAMES[role].split()[:7])
    return f"no {noun} is known as the {role}, among {', '.join(names)[:200]}. Name it one of {known}."


class Rows:
    def __init__(self, path: Path, finder: FileFinder) -> None:
        self._path, self._finder = path, finder
        self._listing = Listing()
        # What their times and channels mean shows only in all of them together.
        self._clips: list[tuple[Clip, str, str, tuple[str, ...]]] = []

    def add(self, columns: Columns, cells: Sequence[str], line: int) -> None:
        """Raises ValueError, with the cause and the fix."""
        name = cells[columns.audio].strip()
        if name.startswith(("$", "{")) and not self._finder.find(name):
            name = _PLACEHOLDER.sub("", name)
        audio, text = self._finder.require(name), cells[columns.text]
        words = split_words(self._read_text(text) if columns.has_text_files else text)
        key = "" if columns.key is None else as_id(cells[columns.key])
        speaker = "" if columns.speaker is None else as_id(cells[columns.speaker])
        if columns.times or columns.channel is not None:
            self._clips.append(
                (Clip.read(audio, line, cells, columns.times, columns.channel), key, speaker, words)
            )
        else:
            own = key or id_of_file(audio)
            utterance = Utterance(own, speaker or own, words, audio, None, None, None, self._path, line)
            (self._listing.named if key else self._listing.named_by_file).append(utterance)

    def add_to(self, listing: Listing) -> None:
        listing.named += self._listing.named
        listing.named_by_file += self._listing.named_by_file
        clips = [each[0] for each in self._clips]
        found = zip(
            self._clips, settle_segments(self._path, clips), choose_channels(self._path, clips), strict=True
        )
        for (clip, key, speaker, words), segment, channel in found:
            start = f"-{round(1000 * segment[0]):08d}" if segment and segment[0] else ""
            own = key or id_of_file(clip.audio) + (f"-c{channel}" if channel else "") + start
            utterance = Utterance(
                own, speaker or own, words, clip.audio, segment, None, channel, self._path, clip.line
            )
            (listing.named if key else listing.named_by_file).append(utterance)

    def _read_text(self, name: str) -> str:
        try:
            return " ".join(line for _, line in read_lines(Path(self._finder.require(name))))
        except InputError as error:
            raise ValueError(str(error)) from None
