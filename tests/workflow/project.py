"""A working directory with a tiny corpus, in which tests run the real Snakemake."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import chdir, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import soundfile
from safetensors.numpy import load_file

from orchestrator.corpus.data_dir import read_data_dir, write_data_dir
from orchestrator.recipe.resolve import resolve_options
from orchestrator.staleness.run import Run
from tests.workflow.in_process import OwnSpareWorker, carry_out

ROOT = Path(__file__).parent.parent.parent
DIGITS = ROOT / "recipes/digits/data"

# 12 iterations of 2 to 4 jobs, of which models 0, 4, 8 and 10 to 12 are kept.
TINY = {
    "train": "data/train",
    "dev": "data/dev",
    "test": "data/test",
    "lexicon": "data/lexicon.txt",
    "lm": "data/lm.arpa",
    "exp": "exp/tiny",
    "speeds": "1",
    "hidden_dim": 16,
    "num_hidden_layers": 1,
    "num_epochs": 6,
    "num_jobs_initial": 2,
    "num_jobs_final": 4,
    "samples_per_iter": 700,
    "minibatch_size": 2,
    "max_models_combine": 3,
    "preserve_model_interval": 4,
    "lm_weights": "0.5,1",
    "word_insertion_penalties": "0",
    "wer_every": 0,
}


class Project:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.options = dict(TINY)
        self.env = {
            **os.environ,
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "KORCH_LOCK_DIR": str(self.directory / "locks"),
            "KORCH_TEST_PROJECT": str(self.directory),
            # Tests that want a GPU ask for one.
            "CUDA_VISIBLE_DEVICES": "",
        }

    @classmethod
    def create(cls, directory, train=slice(0, 24), test=slice(0, 4)):
        project = cls(directory)
        data = project.directory / "data"
        (data / "audio").mkdir(parents=True)
        shutil.copy(ROOT / "Snakefile", project.directory)
        shutil.copytree(ROOT / "conf", project.directory / "conf")
        for name in ("lexicon.txt", "lm.arpa"):
            shutil.copy(DIGITS / name, data)
        _copy_utterances(DIGITS / "train", data / "train", train)
        _copy_utterances(DIGITS / "train", data / "dev", slice(100, 104))
        _copy_utterances(DIGITS / "test", data / "test", test)
        return project

    def copy(self, directory):
        shutil.copytree(self.directory, directory, symlinks=True)
        return Project(directory)

    @property
    def exp(self):
        return self.directory / self.options["exp"]

    def add_rules(self, text):
        with (self.directory / "Snakefile").open("a") as snakefile:
            snakefile.write(f"\n{textwrap.dedent(text)}\n")

    def command(self, *arguments, cores=2, **options):
        merged = {**self.options, **options}
        pairs = [f"{name}={value}" for name, value in merged.items() if value is not None]
        return ["snakemake", *arguments, *(["--cores", str(cores)] if cores else []), "--config", *pairs]

    def start(self, *arguments, **options):
        """A run in a session of its own, whose output goes to the file `process.output`."""
        output = self.directory / f"output.{time.monotonic_ns()}.txt"
        with output.open("w") as stream:
            process = subprocess.Popen(
                self.command(*arguments, **options),
                cwd=self.directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        process.output = output
        return process

    def run(self, *arguments, status=0, **options):
        """The output of a run that must end with `status`, and without a traceback."""
        process = self.start(*arguments, **options)
        try:
            process.wait(timeout=600)
        finally:
            process.kill()
        output = process.output.read_text()
        assert process.returncode == status, output
        assert "Traceback" not in output, output
        return output

    def run_here(self, spare_worker=OwnSpareWorker, cores=1, target="report", **options):
        """Without Snakemake or any other process. Returns the names of the steps that ran."""
        given = {name: value for name, value in {**self.options, **options}.items() if value is not None}
        with chdir(self.directory):
            return carry_out(Run(resolve_options(given), cores), spare_worker, target)

    def inject(self, **faults):
        """Make the workers misbehave; `faults/sitecustomize.py` lists the ways."""
        site = str(Path(__file__).with_name("faults"))
        self.env["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        self.env["KORCH_TEST_FAULTS"] = json.dumps({"directory": str(self.directory), **faults})

    def tensors(self):
        return {name: array.tobytes() for name, array in load_file(self.exp / "final.safetensors").items()}

    def wer(self):
        return float((self.exp / "decode_test/wer").read_text().split()[1])

    def records(self, exp=None):
        path = self.directory / (exp or self.exp) / "jobs.jsonl"
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        return [json.loads(line) for line in lines if line.endswith("\n")]

    def stamp_times(self):
        return {path.stem: path.stat().st_ctime_ns for path in (self.exp / "stamps").glob("*.done")}

    def redone_since(self, stamp_times):
        return {name for name, time in self.stamp_times().items() if stamp_times.get(name) != time}

    def snapshot(self):
        return {path: path.stat().st_ctime_ns for path in self.exp.rglob("*") if path.is_file()}

    def processes(self):
        """The live processes that a run in this directory has started, by id."""
        mark = f"KORCH_TEST_PROJECT={self.directory}\0".encode()
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            try:
                if mark in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_bytes().replace(b"\0", b" ").decode()
            except OSError:
                continue
        return found


@contextmanager
def cleaning_up(project):
    try:
        yield project
    finally:
        kill(project.processes())


def kill(pids, number=signal.SIGKILL):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _copy_utterances(source, target, chosen):
    """Each into a WAV file of its own, named by a relative path."""
    utterances = []
    for utterance in read_data_dir(source)[chosen]:
        samples, rate = soundfile.read(utterance.audio, dtype="int16")
        start, end = (round(seconds * rate) for seconds in utterance.segment or (0, len(samples) / rate))
        soundfile.write(target.parent / f"audio/{utterance.id}.wav", samples[start:end], rate)
        utterances.append(replace(utterance, audio=f"data/audio/{utterance.id}.wav", segment=None))
    write_data_dir(target, utterances)
