import numpy as np
import pytest
import soundfile

from orchestrator.corpus.utterance import Utterance
from orchestrator.egs.index import read_egs, write_egs
from orchestrator.errors import KorchError
from orchestrator.features.config import FeatureConfig
from orchestrator.features.extract import write_shard
from orchestrator.features.store import FeatureSet, gather
from orchestrator.units.lexicon import Lexicon
from tests.workflow.project import DIGITS

LEXICON = Lexicon({"AB": [("a", "b"), ("b",)], "BA": [("b", "a")]})


def index(directory, transcripts):
    """Each utterance has 12 frames, so 4 outputs."""
    soundfile.write(directory / "a.wav", np.zeros(400 + 11 * 160), 16000)
    utterances = [Utterance(key, "speaker", (), str(directory / "a.wav")) for key in transcripts]
    write_shard(utterances, FeatureConfig("fbank"), [1.0], directory, 0)
    gather(directory, 1)
    words = {key: text.split() for key, text in transcripts.items()}
    write_egs(directory, "train", FeatureSet(directory, "none"), words, LEXICON, 3)
    return read_egs(directory, "train")


def test_what_cannot_be_an_example_is_counted_and_listed(tmp_path, capsys):
    egs = index(tmp_path, {"1": "AB AB", "2": "AB BA", "3": "", "4": "CD", "5": "BA"})
    assert egs.rows.tolist() == [0, 2, 4]
    assert [egs.labels_of(k).tolist() for k in range(3)] == [[1, 2, 1, 2], [], [2, 1]]
    assert "2 of 5 train utterances" in capsys.readouterr().err
    assert (tmp_path / "train.left_out.tsv").read_text() == (
        "2\tits audio is too short for its transcript\n4\tthe lexicon lacks 'CD'\n"
    )


def test_a_lexicon_in_another_case_is_an_error(tmp_path):
    with pytest.raises(KorchError, match=r"the lexicon lacks 'ab'.*also in case"):
        index(tmp_path, {"1": "ab", "2": "ba"})


def test_train_pronunciations_picks_among_the_lexicons_entries(project, capfd):
    lexicon = project.directory / "two-ways.txt"
    lexicon.write_text("FOUR oh\n" + (DIGITS / "lexicon.txt").read_text())

    def trains_on_oh(**options):
        project.run_here(target="egs", lexicon=lexicon, **options)
        egs = read_egs(project.exp / "egs", "train")
        return egs.units.index("oh") + 1 in egs.labels

    assert trains_on_oh()
    assert not trains_on_oh(train_pronunciations="FOUR F AO R,TEN T EH N", stage="egs")
    assert "two-ways.txt has no entry 'TEN T EH N'" in capfd.readouterr().err
