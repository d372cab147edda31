"""A clip that is aligned alone starts from how the units sound in the training speech."""

import errno
import shutil
from dataclasses import replace

import numpy as np
import pytest

from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.errors import KorchError
from orchestrator.experiment.model_file import read_model, write_model
from orchestrator.experiment.paths import Experiment
from orchestrator.inference import Aligner, export_model
from orchestrator.inference.alignment.boundaries import UNIT, Refiner
from orchestrator.staleness.previous import set_aside
from tests.workflow.project import Project

KEPT, EXPORTED = "final.sounds.safetensors", "model.sounds.safetensors"


@pytest.fixture
def exp(trained, tmp_path):
    """With few training utterances, and nothing learnt from them yet."""
    exp = shutil.copytree(trained.exp, tmp_path / "exp", ignore=shutil.ignore_patterns("*.sounds.*"))
    write_data_dir(exp / "data/train", read_data_dir(exp / "data/train")[:6])
    return exp


@pytest.fixture(scope="module")
def clips(trained):
    return read_data_dir(trained.exp / "data/test")


def times(model, clips, **options):
    aligner = Aligner(model, **options)
    return [word[1:3] for each in clips for word in aligner.file(each.audio, " ".join(each.words)).words]


def change_training(exp, change):
    write_data_dir(exp / "data/train", map(change, read_data_dir(exp / "data/train")))


def test_lone_clips_get_nearly_the_times_that_they_have_in_a_set(trained, clips, tmp_path):
    export_model(trained.exp, tmp_path / "out")
    alone = times(tmp_path / "out", clips)
    assert alone == times(trained.exp, clips)
    in_a_set = Aligner(trained.exp).data(trained.exp / "data/test")
    together = [word[1:3] for each in in_a_set for word in each.words]
    assert np.mean(abs(np.array(alone) - together) < 0.025) > 0.8
    export_model(tmp_path / "out", tmp_path / "again")
    assert (tmp_path / "again" / EXPORTED).read_bytes() == (tmp_path / "out" / EXPORTED).read_bytes()
    (tmp_path / "out" / EXPORTED).write_bytes(b"cut")
    with pytest.raises(KorchError, match="export the model again"):
        times(tmp_path / "out", clips)


def test_the_audio_in_hand_outweighs_the_training_speech():
    def learnt(sounds, trained=None):
        refiner = Refiner(3, 0.01, lambda: trained)
        for _ in range(200):
            cepstra = sounds[np.repeat([0, 1, 2, 0], 20)] + random.normal(0, 1, (80, 13))
            refiner.add(np.array([(0, 1, 0.29, 0.3), (0, 2, 0.49, 0.5)], UNIT), [cepstra.astype(np.float32)])
        refiner.flush()
        return refiner.learnt

    random = np.random.default_rng(0)
    sounds = np.column_stack([[-30, 0, 0], random.normal(0, 3, (3, 12))])
    trained, own = learnt(sounds), learnt(sounds * 1.5)
    both = learnt(sounds * 1.5, trained)
    trained, own, both = (sums[:, 1:13] / sums[:, -1:] for sums in (trained, own, both))
    assert np.linalg.norm(both - own) < 0.1 * np.linalg.norm(trained - own)


def test_an_experiment_learns_once_for_each_network(exp, clips, capfd):
    def learns():
        times(exp, clips[:1])
        return "learning how the units sound" in capfd.readouterr().err

    assert [learns(), learns()] == [True, False]
    (exp / KEPT).write_bytes(b"cut")
    assert [learns(), learns()] == [True, False]
    stored = read_model(exp / "final.safetensors")
    write_model(exp / "final.safetensors", stored.tensors, {**stored.fields, "steps": 1}, durable=False)
    assert [learns(), learns()] == [True, False]


def test_a_read_only_experiment_gives_the_same_times_and_export(exp, clips, tmp_path, monkeypatch):
    def replace_outside(path, target):
        """Permissions would not stop root."""
        if path.is_relative_to(exp):
            raise OSError(errno.EROFS, "Read-only file system")
        return path.rename(target)

    monkeypatch.setattr("pathlib.Path.replace", replace_outside)
    export_model(exp, tmp_path / "out")
    assert times(exp, clips[:2]) == times(tmp_path / "out", clips[:2])
    assert (tmp_path / "out" / EXPORTED).exists() and not list(exp.glob("*sounds*"))


def test_the_training_audio_is_neither_read_nor_piped(exp, tmp_path):
    export_model(exp, tmp_path / "before")
    (exp / KEPT).unlink()
    change_training(exp, lambda each: replace(each, audio=f"touch {tmp_path}/ran |"))
    export_model(exp, tmp_path / "out")
    assert (tmp_path / "out" / EXPORTED).read_bytes() == (tmp_path / "before" / EXPORTED).read_bytes()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("lost", ["data/train", "features/train"])
def test_a_lost_training_set_costs_only_a_warning(exp, clips, tmp_path, capfd, lost):
    shutil.rmtree(exp / lost)
    export_model(exp, tmp_path / "out")
    assert "the training set cannot be read" in capfd.readouterr().err
    assert times(exp, clips[:1]) == times(tmp_path / "out", clips[:1]) and not (exp / KEPT).exists()


def test_borrowed_features_teach_for_as_long_as_they_are_the_same(tmp_path, monkeypatch, capfd):
    project, borrower = Project.create(tmp_path), tmp_path / "exp/borrower"
    monkeypatch.chdir(tmp_path)
    project.run_here(target="egs")
    project.run_here(exp=borrower, egs_dir="exp/tiny", num_epochs=1)
    assert Aligner(borrower).learn_sounds()
    project.run_here(target="features", feature_config="conf/mfcc_hires.conf")
    assert not Aligner(borrower).learn_sounds()
    assert "exp/tiny, which had its features, is gone or has others" in capfd.readouterr().err


def test_replaced_training_learns_from_the_set_that_its_experiment_has(exp):
    kept = set_aside(Experiment(exp), "a test")
    assert np.array_equal(Aligner(kept).learn_sounds().sums, Aligner(exp).learn_sounds().sums)


def test_a_model_of_ready_made_features_keeps_its_sounds_for_audio(exp, clips, tmp_path):
    expected, stored = times(exp, clips[:4]), read_model(exp / "final.safetensors")
    write_model(exp / "final.safetensors", stored.tensors, {**stored.fields, "features": None}, durable=False)
    export_model(exp, tmp_path / "out")
    config = tmp_path / "fbank.conf"
    settings = stored.fields["features"]["settings"]
    config.write_text("".join(f"--{name}={value}\n" for name, value in settings.items()))
    assert times(tmp_path / "out", clips[:4], fbank_config=config) == expected
