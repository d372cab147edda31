"""Decodes copies of AN4's test set with Kaldi's nnet2 model and graph, on one core and on two, beside Kaldi.

    .venv/bin/python -m benchmarks.decoding [MINUTES [BEAM]]

korch's times are those of a whole run of Snakemake, from the set's features to its `hyp.txt`.
`benchmarks.search` times the search alone, and the sweep, on a large graph.
"""

import shutil
import tempfile
from itertools import count
from pathlib import Path

from benchmarks.harness import Comparison, kaldi_environment, run_benchmark, shared_data
from benchmarks.measure import Cost, measure
from orchestrator.corpus.table import read_table
from tests.workflow.kaldi_project import KaldiProject

ROOT = Path(__file__).parent.parent
FRAMES_PER_MINUTE = 6000


def write_copies(an4: Path, target: Path, minutes: float) -> float:
    """Gives the true minutes."""
    source = an4 / "data/test_hires"
    frames = read_table(source / "utt2num_frames", int)
    # Every speaker comes early, so that a short set is like a long one.
    keys = [key for first in range(13) for key in list(frames)[first::13]]
    chosen, total = {}, 0
    for number in count():
        if total >= minutes * FRAMES_PER_MINUTE:
            break
        key = keys[number % len(keys)]
        chosen[f"{key}-{number:06}"], total = key, total + frames[key]
    target.mkdir()
    for name in ("text", "utt2spk", "feats.scp", "cmvn.scp"):
        table = read_table(source / name, lambda value: value.replace("data/", f"{an4}/data/"))
        rows = table if name == "cmvn.scp" else {copy: table[key] for copy, key in sorted(chosen.items())}
        (target / name).write_text("".join(f"{key} {value}\n" for key, value in rows.items()))
    return total / FRAMES_PER_MINUTE


def time_kaldi(directory: Path, model: Path, data: str, beam: float, flags: str) -> Cost:
    features = f"ark:apply-cmvn --utt2spk=ark:{data}/utt2spk scp:{data}/cmvn.scp scp:{data}/feats.scp ark:- |"
    options = f"--beam={beam} --max-active=7000 --acoustic-scale=0.1 {flags}".split()
    command = ["nnet-latgen-faster", *options, model, "exp/tri3/graph/HCLG.fst", features, "ark:/dev/null"]
    return measure(command, directory, env=kaldi_environment())


def main(minutes: float = 60, beam: float = 20) -> Comparison:
    an4 = shared_data() / "kaldi-an4"
    kaldi_environment()
    model = an4 / "exp/nnet2/final.mdl"
    with tempfile.TemporaryDirectory() as scratch:
        directory = KaldiProject(an4, Path(scratch, "recipe")).directory
        shutil.copy(ROOT / "Snakefile", directory)
        wanted = {"long": minutes, "tenth": minutes / 10, "kaldi": 1.5}
        lengths = {name: write_copies(an4, directory / "data" / name, each) for name, each in wanted.items()}
        options = (
            "objective=ce train=data/train lang=data/lang ali=exp/tri3_ali graph=exp/tri3/graph exp=exp/nnet "
            f"init_model={model} num_epochs=0 beam={beam} lm_weights=10 word_insertion_penalties=0 "
            "test=data/long,data/tenth"
        ).split()

        def snakemake(target: str, cores: int) -> Cost:
            return measure(["snakemake", target, "--cores", cores, "--config", *options], directory, cores)

        def decode(name: str, cores: int) -> Cost:
            (directory / f"exp/nnet/stamps/forward.{name}.done").unlink(missing_ok=True)
            cost = snakemake(f"hyp.{name}", cores)
            show(f"korch, {cores} core{'s' * (cores > 1)}", lengths[name], cost)
            return cost

        snakemake("combine", 2)
        snakemake("hyp.dev", 2)
        print(f"{'':<42}{'minutes':>8}{'seconds':>9}{'CPU s':>8}{'MB':>6}{'x real time':>13}")
        tenth, one = decode("tenth", 1), decode("long", 1)
        hypotheses = (directory / "exp/nnet/decode_long/hyp.txt").read_bytes()
        two = decode("long", 2)
        same = hypotheses == (directory / "exp/nnet/decode_long/hyp.txt").read_bytes()
        samples = {"korch": [one.cpu_seconds / lengths["long"]]}
        for flags in ("--lattice-beam=8", "--lattice-beam=0.1"):
            kaldi = time_kaldi(directory, model, "data/kaldi", beam, flags)
            show(f"nnet-latgen-faster {flags}", lengths["kaldi"], kaldi)
            samples[f"Kaldi, {flags}"] = [kaldi.cpu_seconds / lengths["kaldi"]]
    print(f"two cores against one: {one.seconds / two.seconds:.2f} times as fast, same hypotheses: {same}")
    print(
        f"ten times the audio: {one.seconds / tenth.seconds:.1f} times the time, "
        f"{one.megabytes / tenth.megabytes:.2f} times the memory"
    )
    return Comparison("CPU seconds for a minute of speech", samples, more_is_better=False)


def show(name: str, minutes: float, cost: Cost) -> None:
    figures = f"{minutes:>8.1f}{cost.seconds:>9.1f}{cost.cpu_seconds:>8.1f}{cost.megabytes:>6.0f}"
    print(f"{name:<42}{figures}{60 * minutes / cost.seconds:>13.1f}", flush=True)


if __name__ == "__main__":
    run_benchmark(main)
