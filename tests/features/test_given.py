from pathlib import Path

import numpy as np
import pytest

from orchestrator.corpus.kaldi_inputs import read_given
from orchestrator.features.extract import write_shard
from orchestrator.features.given import GivenFeatures, index_given
from orchestrator.features.store import gather
from tests.kaldi.archives import read_matrices
from tests.workflow import made_up_recipe as recipe
from tests.workflow.made_up_recipe import FBANK, MFCC, compute, statistics, write_features, write_matrices


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def cepstra():
    return compute(MFCC)


def assert_normalised_by(expected, matrices, listed):
    utterances, directory = write_features("data", matrices), Path("features")
    write_matrices("data/cmvn", listed)
    write_shard(utterances, MFCC, [1], directory, 0)
    gather(directory, 1)
    index_given(directory, utterances, read_given(Path("data"), utterances, [], "speaker"), MFCC)
    features = GivenFeatures(directory, "speaker", True)
    for row, each in enumerate(utterances):
        mean, square = expected[each.speaker][:, :-1] / expected[each.speaker][0, -1]
        np.testing.assert_allclose(
            features[row], (matrices[each.id] - mean) / np.sqrt(square - mean**2), atol=1e-3
        )


EARLIER_FEATURES = {
    "mel energies": lambda matrices: compute(FBANK),
    "13 cepstra": lambda matrices: {key: each[:, :13] for key, each in matrices.items()},
    "louder": lambda matrices: {key: each + 60 * (np.arange(40) == 0) for key, each in matrices.items()},
    "scaled": lambda matrices: {key: each * 5 for key, each in matrices.items()},
}


@pytest.mark.parametrize("step", [1, 2], ids=["all", "a subset"])
@pytest.mark.parametrize("earlier", EARLIER_FEATURES)
def test_statistics_of_other_features_are_not_used(cepstra, earlier, step, capsys):
    matrices = dict(list(cepstra.items())[::step])
    assert_normalised_by(statistics(matrices), matrices, statistics(EARLIER_FEATURES[earlier](cepstra)))
    assert "statistics of other features for 5 of 5 speakers" in capsys.readouterr().err


def test_one_speaker_whose_features_were_made_again_is_noticed(cepstra, capsys):
    matrices = {key: each + 1 if key.startswith("adam") else each for key, each in cepstra.items()}
    assert_normalised_by(statistics(matrices), matrices, statistics(cepstra))
    assert "1 of 5 speakers, such as adam" in capsys.readouterr().err


def test_the_statistics_of_a_larger_directory_and_faked_ones_are_used(cepstra, capsys):
    whole = statistics(cepstra)
    assert_normalised_by(whole, dict(list(cepstra.items())[::4]), whole)
    for sums in whole.values():
        sums[:, :3] = [[0], [sums[0, -1]]]
    assert_normalised_by(whole, cepstra, whole)
    faked = dict.fromkeys(whole, np.array([[0.0] * 40 + [1], [1] * 40 + [0]]))
    assert_normalised_by(faked, cepstra, faked)
    assert capsys.readouterr().err == ""


def test_the_sliding_mean_is_kaldis(cepstra, kaldi):
    speech = np.concatenate(list(cepstra.values()))
    lengths = dict(zip(cepstra, (1, 2, 599, 600, 601, 602, 1500), strict=False))
    utterances = write_features("data", {key: speech[:length] for key, length in lengths.items()})
    write_shard(utterances, MFCC, [1], directory := Path("features"), 0)
    gather(directory, 1)
    index_given(directory, utterances, read_given(Path("data"), utterances, [], "sliding"), MFCC)
    features = GivenFeatures(directory, "sliding", False)
    kaldi("apply-cmvn-sliding --center=true scp:data/feats.scp ark:theirs.ark")
    theirs = dict(read_matrices(Path("theirs.ark")))
    assert features.frames.tolist() == list(lengths.values())
    for row, key in enumerate(features.ids):
        np.testing.assert_allclose(features[row], theirs[key], atol=2e-5)


@pytest.mark.parametrize("cmvn", ["none", "sliding"])
def test_a_model_without_speakers_means_does_not_read_the_file(cmvn):
    recipe.write_recipe()
    recipe.run("lender", exit_stage="train")
    assert "train.schedule" in recipe.run("borrower", cmvn=cmvn, egs_dir="lender", exit_stage=1)
    Path("data/train/cmvn.scp").write_text("nobody nowhere.ark:0\n")
    assert "given.train" in recipe.run(cmvn=cmvn, exit_stage="train")
    Path("data/train/cmvn.scp").unlink()
    assert recipe.run(cmvn=cmvn, exit_stage="train") == []
