"""Lists whose words cannot be those of their audio stop `korch check` and a run alike."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from orchestrator.cli import check as command
from orchestrator.corpus.problems import InputErrors, in_order
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.workflow.in_process import carry_out

ROWS = range(40)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d").mkdir()
    for row in ROWS:
        soundfile.write(f"{row}.wav", np.random.default_rng(row).uniform(-0.5, 0.5, (8000, 2)), 16000)


def words(row):
    return f"{'abcdefgh'[row % 8]} {'abcde'[row // 8]}"


def write(name, line, header=""):
    Path(name).write_text(header + "".join(f"{line(row)}\n" for row in ROWS))
    return name


def data_dir(file=str, text=words, segment=None):
    write("d/text", lambda row: f"u{row} {text(row)}")
    write("d/wav.scp", lambda row: f"u{row} {file(row)}.wav")
    if segment:
        write("d/segments", lambda row: f"u{row} u{row} {segment(row)}")
    return "d"


@pytest.fixture
def errors(capsys):
    def find(train, **options):
        options = {"train": train, "exp": "exp", "num_jobs_initial": 1, "num_jobs_final": 1, **options}
        command.main([*(f"{name}={value}" for name, value in options.items()), "--json"])
        found = [
            each for each in json.loads(capsys.readouterr().out)["problems"] if each["severity"] == "error"
        ]
        try:
            carry_out(Run(resolve_options(options), 1), target="data")
            assert not found
        except InputErrors as error:
            assert [each._asdict() for each in in_order(error.problems)] == found
            assert not Path("exp/data").exists()
        return ["{kind} {file}:{line} {message}".format(**each) for each in found]

    return find


@pytest.mark.parametrize(
    ("file", "start"),
    [
        (lambda row: 0, "d/wav.scp:2 39 of 40"),
        (lambda row: row // 2, "d/wav.scp:2 20 of 40"),
        (lambda row: min(row, 34), "d/wav.scp:36 5 of 40"),
    ],
    ids=["one file", "pairs", "a few"],
)
def test_a_wav_scp_that_lacks_its_segments(errors, file, start):
    (error,) = errors(data_dir(file))
    assert error.startswith(f"shared-file {start} utterances") and "a segments file" in error


def test_segments_that_all_have_the_same_times(errors):
    (error,) = errors(data_dir(lambda row: 0, segment=lambda row: "0 0.4"))
    assert error.startswith("shared-file d/segments:2 39 of 40") and "the times" in error


def test_a_list_whose_rows_name_one_file(errors):
    (error,) = errors(write("a.csv", lambda row: f"u{row},0.wav,{words(row)}", "utt_id,path,text\n"))
    assert error.startswith("shared-file a.csv:3 39 of 40") and "parts of a recording" in error


def test_a_list_without_ids_whose_rows_name_one_file(errors):
    found = errors(write("a.csv", lambda row: f"0.wav|{words(row)}"))
    assert len(found) == 39 and all("parts of a recording" in each for each in found)


@pytest.mark.parametrize(
    "case",
    [
        {"file": lambda row: 0, "segment": lambda row: f"{row / 1000} 0.4"},
        {"file": lambda row: row // 2, "segment": lambda row: f"0 -1 {row % 2}"},
        {"file": lambda row: row // 2, "text": lambda row: words(row // 2)},
        {"file": lambda row: max(row, 2)},
        {"text": lambda row: words(row) * (row % 2)},
    ],
    ids=["segments", "channels", "repeated rows", "one clip thrice", "half empty"],
)
def test_these_are_no_error(errors, case):
    assert errors(data_dir(**case)) == []


def test_mostly_empty_transcripts(errors):
    (error,) = errors(data_dir(text=lambda row: words(row) * (row < 5)))
    assert error.startswith("mostly-empty d/text:6 35 of the train set's 40") and "another column" in error


def test_a_test_set_may_be_all_noise_but_not_mostly_untranscribed(errors):
    train = data_dir()
    (error,) = errors(train, test=write("some.csv", lambda row: f"{row}|{'a' * (row < 5)}"))
    assert error.startswith("mostly-empty some.csv:6 35 of the some set's 40")
    assert errors(train, test=write("noise.csv", lambda row: f"{row},", "path,text\n")) == []
