"""All of a list's relative paths start from one folder."""

import json
from pathlib import Path

import pytest

from orchestrator.corpus.data_dir import source_files
from orchestrator.corpus.formats import read_set
from orchestrator.corpus.problems import Problems, in_order

KEYS = "abc"
# For each form: the list, and its line for an id.
FORMS = {
    "csv": ("list.csv", "wav/{0}.wav|x"),
    "no suffix": ("list.csv", "wav/{0}|x"),
    "manifest": ("list.json", '{{"audio_filepath": "wav/{0}.wav", "text": "x"}}'),
    "wav.scp": ("wav.scp", "{0} wav/{0}.wav"),
    "pipes": ("wav.scp", "{0} sox wav/{0}.wav -t wav - speed 0.9 |"),
    "feats.scp": ("feats.scp", "{0} wav/{0}.wav:7"),
}
HOME = Path("s5/data/test")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HOME.mkdir(parents=True)


@pytest.fixture(params=FORMS)
def given(request):
    name, line = FORMS[request.param]
    (HOME / name).write_text("".join(f"{line.format(key)}\n" for key in KEYS))
    if not name.endswith(".scp"):
        return HOME / name
    (HOME / "text").write_text("".join(f"{key} x\n" for key in KEYS))
    return HOME


def put(folder, keys, content=None):
    Path(folder).mkdir(exist_ok=True)
    paths = [Path(folder, f"{key}.wav").absolute() for key in keys]
    for path in paths:
        path.write_text(content or str(path))
    return paths


def files_of(given):
    return [path for each in read_set([given]) for path in source_files(each)]


def errors_of(given):
    read_set([given], problems := Problems())
    return in_order(problems.errors)


@pytest.mark.parametrize("base", [HOME, Path()])
def test_either_folder_can_be_the_base(given, base):
    files = put(base / "wav", KEYS)
    assert files_of(given) == files


def test_a_kaldi_recipes_paths_start_two_folders_up():
    (HOME / "text").write_text("a x\n")
    (HOME / "wav.scp").write_text("a wav/a.wav\n")
    files = put("s5/wav", "a")
    assert files_of(HOME) == files


def test_the_folder_above_the_working_directory_is_a_last_resort(monkeypatch):
    (HOME / "text").write_text("a x\n")
    (HOME / "wav.scp").write_text("a wav/a.wav\n")
    monkeypatch.chdir(HOME.parent)
    for folder in ("../wav", "wav"):
        (file,) = put(folder, "a")
        assert files_of(Path(HOME.name)) == [file.resolve()]


@pytest.mark.parametrize("gone", "ac")
def test_a_missing_file_is_not_taken_from_another_folder(given, gone):
    put(HOME / "wav", KEYS.replace(gone, ""))
    (other,) = put("wav", gone)
    (error,) = errors_of(given)
    assert (error.kind, error.line) == ("missing-file", KEYS.index(gone) + 1)
    assert f"under {HOME.absolute()}," in error.message and str(other) in error.message


def test_a_namesake_in_the_working_directory_is_not_read(given):
    files = put(HOME / "wav", KEYS)
    put("wav", "b")
    assert files_of(given) == files


@pytest.mark.parametrize("at_home", [KEYS, "c"])
def test_two_folders_with_different_files_are_both_named(given, at_home):
    ours, theirs = put(HOME / "wav", at_home), put("wav", KEYS)
    errors = errors_of(given)
    assert [each.kind for each in errors] == ["ambiguous-path"] * len(at_home)
    assert str(ours[-1]) in errors[-1].message and str(theirs[-1]) in errors[-1].message


@pytest.mark.parametrize("linked", [False, True])
def test_links_and_copies_are_no_rivals(given, linked):
    put(HOME / "wav", KEYS, "same")
    if linked:
        Path("wav").symlink_to(HOME / "wav")
    else:
        put("wav", KEYS, "same")
    assert [path.name for path in files_of(given)] == ["a.wav", "b.wav", "c.wav"]


@pytest.mark.parametrize("suffix", ["", ".wav"])
@pytest.mark.parametrize("folder", ["test", "clips", "."])
def test_a_bare_name_is_not_taken_from_the_folder_of_another_set(suffix, folder):
    (listing := HOME / "test.csv").write_text("".join(f"{key}{suffix}|x\n" for key in KEYS))
    files = put(HOME / folder, KEYS)
    assert files_of(listing) == files
    files[0].unlink()
    (other,) = put(HOME / "train", "a")
    (error,) = errors_of(listing)
    assert (error.kind, error.line) == ("missing-file", 1)
    assert f"under {files[0].parent}," in error.message and str(other) in error.message


def test_absolute_paths_go_with_any_base():
    files = [*put("wav", "a"), *put(HOME / "wav", "b")]
    entries = ({"audio_filepath": name, "text": "x"} for name in (str(files[0]), "wav/b.wav"))
    (listing := HOME / "list.json").write_text("\n".join(map(json.dumps, entries)))
    assert files_of(listing) == files
