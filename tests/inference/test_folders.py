from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.inference.folders import Found, find_recordings, output_names


def names(*paths):
    return list(map(str, output_names(find_recordings(map(Path, paths)), ".srt")))


def test_subtitles_are_named_after_their_recordings():
    assert names("a/x.wav", "b/y.1.mp3") == ["x.srt", "y.1.srt"]
    assert names("a/x.wav", "a/x.mp3", "a/y.wav") == ["x.wav.srt", "x.mp3.srt", "y.srt"]
    assert names("a/x.wav", "b/x.wav") == ["a/x.wav.srt", "b/x.wav.srt"]


PATHS = list(map("".join, product(["", "../"], ["", "a/", "a/b/"], ["x.wav", "x.mp3", "x.wav.mp3"])))


@given(st.lists(st.sampled_from(PATHS), unique=True))
def test_no_two_recordings_share_a_file_and_none_leaves_the_folder(paths):
    found = output_names([Found(Path(path), Path(Path(path).name)) for path in paths], ".srt")
    assert len(set(found)) == len(paths)
    assert not any(name.is_absolute() or ".." in name.parts for name in found)


def test_a_folder_with_no_audio_is_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match=r"no wav\.scp, and no file that ends in"):
        find_recordings([tmp_path])
