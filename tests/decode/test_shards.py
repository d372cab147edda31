import gzip
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.corpus.utterance import Utterance
from orchestrator.decode import posteriors
from orchestrator.decode.dispatch import bundles
from orchestrator.decode.posteriors import bundle_path, read_shard, write_index, write_posteriors
from orchestrator.errors import KorchError
from orchestrator.options import Options
from orchestrator.stages.decode import search_shards
from tests.workflow.project import Project


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30), st.integers(1, 30))
def test_shards_hold_each_utterance_once_and_are_equally_long(lengths, shards):
    frames, shards = np.array(lengths), min(shards, len(lengths))
    rows = [np.concatenate(bundle) for bundle in bundles(frames)]
    with tempfile.TemporaryDirectory() as folder:
        for number, own in enumerate(rows):
            write_posteriors(bundle_path(Path(folder), number), {str(k): np.full(frames[k], k) for k in own})
        write_index(Path(folder), [frames[own] for own in rows])
        read = [list(read_shard(Path(folder), shard, shards)) for shard in range(shards)]
    assert sorted(int(key) for shard in read for key, _ in shard) == list(range(len(frames)))
    assert all(list(matrix) == [int(key)] * frames[int(key)] for shard in read for key, matrix in shard)
    assert (
        max(sum(len(matrix) for _, matrix in shard) for shard in read) <= frames.sum() / shards + frames.max()
    )


@pytest.mark.parametrize(
    ("count", "seconds", "cores", "shards"),
    [
        (720, 5, 64, 64),
        (120, 30, 64, 64),
        (720, 5, 2, 2),
        (720, 5, None, 72),
        (10, 3, 64, 1),
        (3, 1200, 64, 3),
    ],
)
def test_one_speakers_hour_fills_the_machine_and_a_tiny_set_does_not(count, seconds, cores, shards):
    utterances = [Utterance(str(k), "one", (), "a.wav", (0, seconds)) for k in range(count)]
    assert search_shards(Options(), utterances, cores) == shards


def test_the_number_of_shards_and_the_bound_on_the_disk_change_no_word(tmp_path, monkeypatch):
    project = Project.create(tmp_path, test=slice(0, 60))
    project.options |= {"lm_weights": "0.1,0.2", "word_insertion_penalties": -4, "conv_channels": 0}
    # A model that has barely learnt, and so says many different words.
    project.options |= {"initial_effective_lrate": 0.001, "final_effective_lrate": 0.0001}

    def results():
        paths = [*project.exp.glob("decode_*/hyp.txt"), *project.exp.glob("decode_*/shards/posteriors.*")]
        return {path: path.read_bytes() for path in paths}

    project.run_here(nj=1)
    alone = results()
    assert len(alone) > 4 and len(set(alone[project.exp / "decode_test/hyp.txt"].split())) > 62
    assert project.run_here(nj=7) == project.run_here(cores=64) == []
    assert "search.test.7_of_7" in project.run_here(nj=7, stage="decode") and results() == alone

    (project.exp / "decode_test/hyp.txt").unlink()
    redone = project.run_here(nj=2)
    assert redone[:3] == ["search.test.1_of_2", "search.test.2_of_2", "hyp.test"] and results() == alone

    lm = project.directory / "data/lm.arpa"
    lm.write_bytes(
        gzip.compress(b"made by hand\n" + lm.read_bytes().replace(b"\t", b" ").replace(b"\n", b" \r\n"))
    )
    redone = project.run_here()
    assert "graph" in redone and "forward.test" not in redone and results() == alone

    shards = project.exp / "decode_test/shards"
    (shards / "notes").write_text("mine")
    monkeypatch.setattr(posteriors, "MOST_BYTES", len(alone[bundle_path(shards, 0)]) + 1)
    project.run_here(nj=2, stage="decode")
    assert list(shards.glob("posteriors.*")) == [bundle_path(shards, 0)]
    assert len(results()) < len(alone) and results().items() <= alone.items()
    assert (shards / "notes").read_text() == "mine" and project.run_here() == []


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "cut short. Copy it again"),
        (lambda text: text.replace("</s>", "END"), "</s> is not among the n-grams. Estimate"),
        (
            lambda text: "mmap lm http://kheafield.com/code format version 5\n\0",
            "KenLM binary. Give the ARPA",
        ),
        (
            lambda text: text.replace("1=12", "1=12\nngram 2=2").replace("\\end\\", "\\2-grams:\n-1 ONE"),
            "cut short",
        ),
    ],
)
def test_a_bad_lm_is_named_before_training(project, damage, message):
    lm = project.directory / "data/lm.arpa"
    lm.write_text(damage(lm.read_text()))
    with pytest.raises(KorchError, match=message):
        project.run_here()
    assert not project.records() and not (project.exp / "train").exists()
