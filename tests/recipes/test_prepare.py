import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from orchestrator.corpus.audio import AudioReader
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.download import content_checksum
from orchestrator.errors import InputError, KorchError

RECIPES = Path(__file__).parents[2] / "recipes"
an4 = runpy.run_path(str(RECIPES / "an4/prepare.py"))
digits = runpy.run_path(str(RECIPES / "digits/prepare.py"))


def test_an4_matches_kaldis_data_directories(shared):
    corpus = an4["prepare"](shared / "corpora/an4")
    for ours, name in [(corpus.train, "train_hires"), (corpus.tests["test"], "test_hires")]:
        assert ours == [
            replace(each, features=None) for each in read_data_dir(shared / "kaldi-an4/data" / name)
        ]
    assert (len(corpus.train), sum(len(each.words) for each in corpus.tests["test"])) == (948, 773)
    assert corpus.lexicon.is_file()
    assert corpus.lm.is_file()


def test_the_an4_download_pins_the_files_that_the_recipe_reads(shared, tmp_path):
    unused = shutil.ignore_patterns("*.filler", "*.phone")
    copy = tmp_path / "an4"
    shutil.copytree(
        shared / "corpora/an4", copy, ignore=unused, copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    assert content_checksum(copy) == an4["DOWNLOAD"].checksum


def test_an4_in_the_wrong_folder(tmp_path):
    with pytest.raises(InputError, match=r"this is not AN4.*corpus="):
        an4["prepare"](tmp_path)
    with pytest.raises(InputError, match="no such directory"):
        an4["prepare"](tmp_path / "absent")
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/an4_train.fileids").write_text("an4_clstk/fash/an251-fash-b\n")
    with pytest.raises(InputError, match=r"fileids:1: there is no file .*an251-fash-b\.wav"):
        an4["prepare"](tmp_path)


def test_digits_is_small_and_tests_on_unseen_voices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpus = digits["prepare"](None)
    train, test = corpus.train, corpus.tests["test"]
    assert (len(train), len(test)) == (520, 104)
    assert not {each.speaker for each in train} & {each.speaker for each in test}
    vocabulary = {line.split()[0] for line in corpus.lexicon.read_text().splitlines()}
    assert {word for each in train for word in each.words} == vocabulary
    assert {word for each in test for word in each.words} == vocabulary
    assert sum(path.stat().st_size for path in (RECIPES / "digits/data").rglob("*")) < 3_000_000
    for utterance in (train[-1], test[-1]):
        audio = AudioReader().read(utterance)
        assert audio.rate == 16000
        assert 0.3 < len(audio.samples) / audio.rate / len(utterance.words) < 1.2


def test_digits_takes_no_corpus(tmp_path):
    with pytest.raises(KorchError, match="recipe=an4"):
        digits["prepare"](tmp_path)
