"""`python -m tests.experiment.store_release CHECKOUT ARCHIVE` has a release store tiny experiments.

Kaldi's programs must be on the PATH, for nnet2's alignments and graph.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import soundfile

DATA = {"train": "data/train", "dev": "data/dev", "test": "data/test"}
# All else is left to the defaults, and to the recipe.
_SMALL = {"num_hidden_layers": 1, "precision": "fp32", "wer_every": 0, "num_jobs_final": 3}
OBJECTIVES = {
    "ctc": {**DATA, **_SMALL, "hidden_dim": 16, "conv_channels": 2},
    "lfmmi": {
        **DATA,
        **_SMALL,
        "objective": "lfmmi",
        "lexicon": "data/lexicon.txt",
        "lm": "data/lm.arpa",
        "hidden_dim": 16,
        "bottleneck_dim": 4,
        "conv_channels": 2,
    },
    "nnet2": {
        **_SMALL,
        "objective": "ce",
        "train": "kaldi/train",
        "test": "kaldi/test",
        "dev_fraction": 0.2,
        "lang": "kaldi/lang",
        "ali": "kaldi/ali",
        "graph": "kaldi/graph",
        "splice_indexes": "layer0/-1:0:1",
        "pnorm_input_dim": 32,
        "pnorm_output_dim": 8,
        "precondition_rank_in": 4,
        "precondition_rank_out": 4,
        "samples_per_iter": 400,
        "num_epochs": 12,
    },
}
HALFWAY = 6
RECIPE = {**DATA, "recipe": "digits", "exp": "exp/recipe"}

_PROGRAM = """
import json, sys
from orchestrator.inference import export_model
from tests.workflow.project import Run, carry_out, resolve_options
runs, objectives = json.loads(sys.argv[1])
for options in runs:
    carry_out(Run(resolve_options(options), 1))
for name in objectives:
    export_model(f"exp/{name}", f"export/{name}", mfcc_config="conf/mfcc.conf" if name == "nnet2" else None)
"""
# Each word is one phone of one state, and the alignments are even.
_KALDI = """
for set in train test; do
  compute-mfcc-feats --config=conf/mfcc.conf scp:kaldi/$set/wav.scp ark:- |
    copy-feats --compress ark:- ark,scp:kaldi/$set/feats.ark,kaldi/$set/feats.scp
  compute-cmvn-stats scp:kaldi/$set/feats.scp ark,scp:kaldi/$set/cmvn.ark,kaldi/$set/cmvn.scp
  rm kaldi/$set/*.wav kaldi/$set/wav.scp
done
cd kaldi
gmm-init-mono topo 13 ali/final.mdl ali/tree
fstcompile loop.txt loop.fst
compile-train-graphs ali/tree ali/final.mdl loop.fst ark:text.int ark:graphs
compile-graph ali/tree ali/final.mdl loop.fst loop.fst graph/HCLG.fst
cd ..
align-equal-compiled ark:kaldi/graphs scp:kaldi/train/feats.scp "ark:| gzip > kaldi/ali/ali.1.gz"
rm kaldi/{topo,loop.*,text.int,graphs}
"""
# An experiment names the folder that it was made in.
_FOLDER = Path("/tmp/project")


def command(objective, state=""):
    return {**OBJECTIVES[objective], "exp": f"exp/{objective}{state}"}


def main(checkout, archive):
    _FOLDER.mkdir()
    try:
        os.chdir(_FOLDER)
        shutil.copytree(checkout / "conf", "conf", ignore=shutil.ignore_patterns("slurm", "grid*"))
        _write_data(checkout / "recipes/digits/data")
        _write_kaldi_files()
        runs = [{**RECIPE, "exit_stage": "features"}]
        for name in OBJECTIVES:
            runs += [command(name), {**command(name, "_halfway"), "exit_stage": HALFWAY}]
        program = [sys.executable, "-c", _PROGRAM, json.dumps([runs, list(OBJECTIVES)])]
        subprocess.run(program, env={**os.environ, "PYTHONPATH": str(checkout)}, check=True)
        for exp in _FOLDER.glob("exp/*"):
            _forget_the_machine(exp)
        with tarfile.open(archive, "w:xz") as stored:
            for part in sorted(os.listdir()):
                stored.add(part, filter=lambda entry: entry.replace(uname="", gname="", deep=False))
    finally:
        shutil.rmtree(_FOLDER)


def _write_data(source):
    text = dict(line.split(" ", 1) for line in (source / "test/text").read_text().splitlines())
    files = sorted((source / "test/audio").iterdir(), key=lambda path: (path.stat().st_size, path.name))
    for name, chosen in {"train": files[:6], "dev": files[6:7], "test": files[7:9]}.items():
        (folder := Path(DATA[name])).mkdir(parents=True)
        ids = sorted(Path(shutil.copy(path, folder)).stem for path in chosen)
        (folder / "text").write_text("".join(f"{key} {text[key]}\n" for key in ids))
        (folder / "utt2spk").write_text("".join(f"{key} {key}\n" for key in ids))
        (folder / "wav.scp").write_text("".join(f"{key} {folder}/{key}.ogg\n" for key in ids))
    for name in ("lexicon.txt", "lm.arpa"):
        shutil.copy(source / name, "data")


def _write_kaldi_files():
    for name in ("train", "test"):
        folder = Path(shutil.copytree(DATA[name], f"kaldi/{name}", ignore=shutil.ignore_patterns("*.ogg")))
        for path in Path(DATA[name]).glob("*.ogg"):
            soundfile.write(folder / f"{path.stem}.wav", *soundfile.read(path))
        listing = folder / "wav.scp"
        listing.write_text(listing.read_text().replace("data/", "kaldi/").replace(".ogg", ".wav"))
    lines = [line.split() for line in Path("kaldi/train/text").read_text().splitlines()]
    words = ["<eps>", "SIL", *sorted({word for _, *said in lines for word in said})]
    labels = [str(label) for label in range(1, len(words))]
    symbols = "".join(f"{word} {label}\n" for label, word in enumerate(words))
    files = {
        "topo": f"<Topology> <TopologyEntry> <ForPhones> {' '.join(labels)} </ForPhones>"
        " <State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.5 </State>"
        " <State> 1 </State> </TopologyEntry> </Topology>\n",
        "loop.txt": "".join(f"0 0 {label} {label}\n" for label in labels) + "0\n",
        "text.int": "".join(f"{key} {' '.join(str(words.index(w)) for w in said)}\n" for key, *said in lines),
        "lang/phones/silence.csl": "1\n",
        **dict.fromkeys(["lang/phones.txt", "ali/phones.txt", "graph/words.txt"], symbols),
    }
    for name, content in files.items():
        Path("kaldi", name).parent.mkdir(parents=True, exist_ok=True)
        Path("kaldi", name).write_text(content)
    subprocess.run(["bash", "-ec", _KALDI], check=True)


def _forget_the_machine(exp):
    shutil.rmtree(exp / "log", ignore_errors=True)
    for path in (exp / "environment.json", exp / "stamps/digests.json"):
        path.unlink(missing_ok=True)
    for path in exp.glob("*.jsonl"):
        path.write_text(path.read_text().replace(f'"{os.uname().nodename}"', '"host"'))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
