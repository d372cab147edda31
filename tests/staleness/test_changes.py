"""Each row of the table in docs/reference/resuming.md is a case: its change must redo its stages."""

import json
import os
import re
import shutil

import pytest
import soundfile

from orchestrator.errors import KorchError
from orchestrator.experiment.stamps import Stamps, write_facts
from orchestrator.options import STAGES
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.workflow.project import ROOT


def edit(name, old, new):
    def change(project):
        path = project.directory / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    return change


def quieter(name):
    def change(project):
        path = project.directory / (project.directory / f"data/{name}/wav.scp").read_text().split()[1]
        before = path.stat()
        samples, rate = soundfile.read(path, dtype="int16")
        soundfile.write(path, samples // 2, rate)
        # Neither the size nor the time gives the change away.
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    return change


def setting(**options):
    return lambda project: project.options.update(options)


def touch_everything(project):
    for path in project.directory.rglob("*"):
        path.touch()


def move_experiment(project):
    project.exp.rename(project.directory / "elsewhere")
    project.options["exp"] = "elsewhere"


def move_audio(project):
    (project.directory / "data/audio").rename(project.directory / "data/sound")
    for path in project.directory.glob("data/*/wav.scp"):
        path.write_text(path.read_text().replace("data/audio", "data/sound"))


def resave_on_windows(project):
    for path in [*project.directory.glob("data/*/text"), project.directory / "conf/fbank.conf"]:
        path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(reversed(path.read_bytes().splitlines())))


def forget_an_option(project):
    path = project.exp / "stamps/facts.json"
    stored = json.loads(path.read_text())
    del stored["facts"]["dropout"]
    path.write_text(json.dumps(stored))


def add_test_set(project):
    shutil.copytree(project.directory / "data/test", project.directory / "data/extra")
    project.options["test"] = "data/test,data/extra"


def cut(name):
    return lambda project: os.truncate(project.exp / name, 100)


CHANGES = {
    "Files are touched": touch_everything,
    "Lists are sorted differently, or saved with CRLF": resave_on_windows,
    "The experiment is moved": move_experiment,
    "The audio is moved": move_audio,
    "`use_gpu`, `jobs_per_gpu`, `precision` or `num_blocks`": setting(
        use_gpu="no", jobs_per_gpu=3, precision="fp16", num_blocks=4
    ),
    "`wer_every`, `wer_utterances` or `nj`": setting(wer_every=2, wer_utterances=2, nj=3),
    "A newer korch has an option more": forget_an_option,
    "A test transcript": edit("data/test/text", " ", " ONE "),
    "A test set's audio": quieter("test"),
    "A test set is added": add_test_set,
    "The language model": edit("data/lm.arpa", "\n-1.", "\n-2."),
    "The LM is estimated instead, or `lm_order`": setting(lm=None, lm_order=2),
    "`search`": setting(search="greedy"),
    "A word is added to the lexicon": edit("data/lexicon.txt", "ONE", "WON W AH N\nONE"),
    "`beam`, `lm_weights` and the like": setting(lm_weights="2"),
    "A dev transcript": edit("data/dev/text", " ", " ONE "),
    "A training transcript": edit("data/train/text", " ", " ONE "),
    "The pronunciation of a training word": edit("data/lexicon.txt", "ONE", "ONE W"),
    "The alphabet, or characters in place of a lexicon": setting(lexicon=None),
    "Training audio": quieter("train"),
    "A training option, such as `num_epochs`": setting(num_epochs=7),
    "The feature config, or `speeds`": edit("conf/fbank.conf", "=40", "=30"),
    "A feature archive is damaged": cut("features/train/feats.0.ark"),
    "The egs are damaged": cut("egs/train.safetensors"),
    "The graph is damaged": cut("graph/TLG.fst"),
    "`final.safetensors` is damaged": cut("final.safetensors"),
}


@pytest.fixture
def finished(finished, monkeypatch):
    """As if it had been made where it is: a copy also counts as moved audio."""
    run, found = survey(finished, monkeypatch, stage="data")
    stamps = Stamps(run.experiment)
    write_facts(run.experiment, found.facts)
    for listing in finished.exp.glob("data/**/wav.scp"):
        listing.write_text(
            re.sub(r" /.*/data/audio", f" {finished.directory}/data/audio", listing.read_text())
        )
    stamps.write("data.all", stamps.products("data.all"), {})
    return finished


def documented_changes():
    page = (ROOT / "docs/reference/resuming.md").read_text()
    table = page[page.index("| Change | Stages redone |") :].split("\n\n")[0]
    return dict(re.findall(r"^\| (.+) \| (.+) \|$", table, re.MULTILINE)[1:])


def survey(project, monkeypatch, **options):
    monkeypatch.chdir(project.directory)
    run = Run(resolve_options({**project.options, **options}))
    return run, run.survey()


def stages_redone(project, monkeypatch, **options):
    try:
        run, found = survey(project, monkeypatch, **options)
    except KorchError as error:
        assert "trained differently" in str(error)
        return "refused"
    stages = {step.stage for step in run.steps if step.name in found.pending}
    return ", ".join(stage for stage in STAGES if stage in stages) or "none"


def test_the_table_has_exactly_these_cases():
    assert list(documented_changes()) == list(CHANGES)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_redoes_the_stages_that_the_table_says(change, finished, monkeypatch):
    CHANGES[change](finished)
    assert stages_redone(finished, monkeypatch) == documented_changes()[change]


@pytest.mark.parametrize(
    ("stage", "first"),
    [
        (-10, "data"),
        (-4, "data"),
        (-3, "egs"),
        (-2, "train"),
        (0, "train"),
        *zip(STAGES, STAGES, strict=True),
    ],
)
def test_stage_takes_names_and_kaldis_numbers(stage, first, finished, monkeypatch):
    assert stages_redone(finished, monkeypatch, stage=stage) == ", ".join(STAGES[STAGES.index(first) :])


def test_another_network_cannot_go_on_from_an_iteration(finished, monkeypatch):
    assert stages_redone(finished, monkeypatch, hidden_dim=32, stage=8) == "refused"
    assert stages_redone(finished, monkeypatch, num_epochs=7, stage="decode") == "refused"
    assert stages_redone(finished, monkeypatch, hidden_dim=32, stage="train").startswith("train")


def test_moved_audio_is_found_once_it_is_needed(finished, monkeypatch):
    move_audio(finished)
    assert stages_redone(finished, monkeypatch, stage="features").startswith("data, features")


def test_the_facts_outlast_damage_to_one_copy(finished, monkeypatch):
    cut("stamps/facts.json")(finished)
    assert stages_redone(finished, monkeypatch) == "none"
    cut("stamps/facts.copy.json")(finished)
    with pytest.raises(KorchError, match="no longer tells what it was trained from"):
        survey(finished, monkeypatch)


def test_snakemake_leaves_a_touched_and_moved_experiment_alone(finished):
    touch_everything(finished)
    move_experiment(finished)
    shutil.rmtree(finished.directory / ".snakemake")
    stamps = finished.stamp_times()
    assert "Nothing to be done" in finished.run("--resources", "gpu=8", cores=64)
    assert not finished.redone_since(stamps)
    archive = (finished.exp / "features/train/feats.scp").read_text().split()[1]
    assert archive.startswith(f"{finished.exp}/features/train/feats.0.ark:")


def test_snakemake_redoes_only_what_is_outdated_and_says_why(finished, reference):
    CHANGES["The language model"](finished)
    CHANGES["A feature archive is damaged"](finished)
    stamps = finished.stamp_times()
    output = finished.run()
    assert "redoing decode, score, report: the language model changed" in output
    assert "redoing features: exp/tiny/features/train/feats.0.ark is damaged" in output
    assert finished.redone_since(stamps) == {
        *("features.train.0", "cmvn.train", "graph", "report.all"),
        *(f"{step}.{name}" for step in ("hyp", "score") for name in ("dev", "test")),
        *("search.dev.1_of_1", "search.test.1_of_1"),
    }
    archive = "features/train/feats.0.ark"
    assert (finished.exp / archive).read_bytes() == (reference.exp / archive).read_bytes()


def test_a_model_outlasts_a_change_of_its_training_data(finished, reference):
    CHANGES["A training transcript"](finished)
    assert "the train set's transcripts changed" in finished.run("data")
    kept = finished.exp / "previous/1/final.safetensors"
    assert kept.read_bytes() == (reference.exp / "final.safetensors").read_bytes()
    assert not list((finished.exp / "train").glob("*.safetensors"))
