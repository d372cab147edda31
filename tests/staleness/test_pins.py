"""Every step works from the inputs that its run began with, or stops."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from orchestrator.base.files import read_record_or_empty
from orchestrator.errors import KorchError
from orchestrator.experiment.digests import Digests
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.pins import Pinned, write_pins
from orchestrator.experiment.stamps import Stamps
from orchestrator.train.loop import Trainer
from tests.workflow import in_process

CHANGED = "changed after this run began"
MODULE = """import torch
class Net(torch.nn.Conv1d):
    def __init__(self, input_dim, output_dim):
        super().__init__(input_dim, output_dim, 3, 3)
    def forward(self, features, lengths):
        return 1 * super().forward(features.transpose(1, 2)).transpose(1, 2)
"""


@contextmanager
def before_step(name, happening):
    real = in_process.run_step

    def run(context):
        if context.step.name == name:
            with mock.patch.object(in_process, "run_step", real):
                happening()
        real(context)

    with mock.patch.object(in_process, "run_step", run):
        yield


def replace(path, old, new):
    data = Path(path).read_bytes()
    assert old in data
    Path(path).write_bytes(data.replace(old, new, 1))


def first_audio():
    return Path("data/train/wav.scp").read_text().split()[1]


@pytest.mark.parametrize(
    ("step", "path", "old", "new"),
    [
        ("data.all", "data/train/text", b" ", b" ONE "),
        ("data.all", "data/test/utt2spk", b" ", b" other"),
        ("features.train.0", None, b"\0\0\0\0", b"\0\0\0\1"),
        ("egs.all", "data/lexicon.txt", b"ONE", b"ONE W"),
        ("graph", "data/lexicon.txt", b"ONE", b"ONE W"),
        ("graph", "data/lm.arpa", b"\n-1.", b"\n-2."),
    ],
)
def test_an_edit_stops_the_step_that_would_read_it(fresh, step, path, old, new):
    path = Path(path or first_audio())
    original = path.read_bytes()
    edit = before_step(step, lambda: path.write_bytes(original.replace(old, new)))
    with edit, pytest.raises(KorchError, match=CHANGED) as error:
        fresh.run_here(target="train", exit_stage=1)
    assert step == "data.all" or path.name in str(error.value)
    path.write_bytes(original)
    assert fresh.run_here(target="train", exit_stage=1)[0] == step


def test_edits_of_what_has_been_read_stop_nothing(trained):
    def edit():
        replace("data/lexicon.txt", b"ONE", b"ONE W")
        for path in ("data/lm.arpa", "data/train/text", first_audio()):
            os.unlink(path)

    final = trained.tensors()
    with before_step("train.schedule", edit):
        trained.run_here(stage="train")
    assert trained.tensors() == final


def test_only_the_first_model_needs_init_model(trained):
    options = {"exp": "exp/tuned", "init_model": "exp/tiny", "target": "combine"}
    final = trained.exp / "final.safetensors"
    with before_step("train.last", lambda: final.rename("away")), pytest.raises(KorchError, match=CHANGED):
        trained.run_here(**options)
    assert not Path("exp/tuned/train/0.safetensors").exists()
    Path("away").rename(final)
    with before_step("train.last", final.unlink):
        assert trained.run_here(**options, num_blocks=2)[-1] == "combine.all"


def test_a_borrower_stops_at_once_when_its_lender_is_redone(trained):
    options, real = {"exp": "exp/borrower", "egs_dir": "exp/tiny"}, Trainer._iterate
    final, text = trained.tensors(), Path("data/train/text").read_bytes()

    def iterate(trainer, row):
        if row.iteration == 2:
            replace("data/train/text", b" ", b" ONE ")
            trained.run_here(target="egs")
        return real(trainer, row)

    with mock.patch.object(Trainer, "_iterate", iterate), pytest.raises(KorchError, match=CHANGED):
        trained.run_here(**options)
    assert {each["iteration"] for each in trained.records("exp/borrower")} == {0, 1}
    Path("data/train/text").write_bytes(text)
    trained.run_here(target="egs")
    trained.options |= options
    trained.run_here(target="combine")
    assert trained.tensors() == final


@pytest.mark.parametrize("step", ["train.last", "combine.all"])
def test_a_worker_runs_no_other_module_than_the_run_began_with(fresh, monkeypatch, step):
    from orchestrator.networks.user import loading

    monkeypatch.setattr(sys, "path", list(sys.path))
    source = Path(f"net_of_{step.partition('.')[0]}.py")
    source.write_text(MODULE)

    def edit():
        replace(source, b"1 *", b"2 *")
        loading._load.cache_clear()  # as in a new worker

    with before_step(step, edit), pytest.raises(KorchError, match=f"source of .*{CHANGED}"):
        fresh.run_here(model=f"{source.stem}:Net")
    assert not Stamps(Experiment(fresh.exp)).read(step)


def test_a_touch_does_no_harm_but_an_edit_that_is_undone_meanwhile_does(tmp_path):
    experiment, path, digests = Experiment(tmp_path), tmp_path / "lexicon", Digests()
    path.write_text("one")
    digests.of([path])
    write_pins(experiment, [("step", {str(path): digests.pin(str(path))})])
    os.utime(path, (1, 1))
    with Pinned(experiment, "step").reading():
        os.link(path, tmp_path / "backup")
    with pytest.raises(KorchError, match=CHANGED), Pinned(experiment, "step").reading():
        path.write_text("two")
        path.write_text("one")


_opened = None


def _note_opening(event, arguments):
    if event == "open" and _opened is not None and isinstance(arguments[0], str | Path):
        _opened.add(os.path.abspath(arguments[0]))


sys.addaudithook(_note_opening)


@contextmanager
def no_unpinned_reading(directory, excused=lambda step, path: False):
    """A new input that a step opens must be added to its `reads`."""
    real = in_process.run_step

    def run(context):
        global _opened
        _opened, experiment, name = set(), context.experiment, context.step.name
        try:
            real(context)
        finally:
            opened, _opened = _opened, None
        readers = (experiment.stamps / f"pins/{reader}.json" for reader in (name, "first_model"))
        pinned = {path for reader in readers for path in read_record_or_empty(reader, 1).get("pins", ())}
        outside = {
            path
            for path in map(Path, opened - pinned)
            if path.is_file() and path.is_relative_to(directory) and not excused(name, path)
            if not path.is_relative_to(experiment.root.absolute())
        }
        assert name == "data.all" or not outside, name

    with mock.patch.object(in_process, "run_step", run):
        yield


def test_steps_open_no_file_of_the_users_that_is_not_pinned(trained):
    replace("data/train/text", b" ", b" OWN ")
    with no_unpinned_reading(trained.directory):
        assert "data.guesses" in trained.run_here(
            exp="exp/chain", objective="lfmmi", bottleneck_dim=4, exit_stage=1
        )
        trained.run_here(exp="exp/tuned", init_model="exp/tiny", lexicon=None, lm=None)


def test_nor_do_those_of_a_kaldi_recipe(kaldi_project):
    ivectors = ",".join(map(kaldi_project.write_ivectors, ("train", "test")))

    def has_checksums(step, path):
        return path.suffix == ".ark" and not step.startswith(("features", "given"))

    with no_unpinned_reading(kaldi_project.directory, has_checksums):
        kaldi_project.run(online_ivector_dir=ivectors, test="data/test", graph="exp/tri3/graph")
