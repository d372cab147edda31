"""`python -m tests.defaults.store_release CHECKOUT ARCHIVE` has a release make tiny experiments."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

DATA = {"train": "data/train", "dev": "data/dev", "test": "data/test"}
# All else is left to the defaults, and to the recipe.
SMALL = {**DATA, "hidden_dim": 16, "num_hidden_layers": 1, "precision": "fp32", "wer_every": 0}
COMMANDS = {
    "finished": {**SMALL, "exp": "exp/finished"},
    "halfway": {**SMALL, "exp": "exp/halfway"},
    "recipe": {**DATA, "recipe": "digits", "exp": "exp/recipe"},
}
_STOPS = {"finished": {}, "halfway": {"exit_stage": 8}, "recipe": {"exit_stage": "features"}}
_PROGRAM = """
import json, sys
from tests.workflow.project import Run, carry_out, resolve_options
for options in json.loads(sys.argv[1]):
    carry_out(Run(resolve_options(options), 1))
"""
# An experiment names the folder that it was made in.
_FOLDER = Path("/tmp/project")


def main(checkout, archive):
    _FOLDER.mkdir()
    try:
        _write_data(checkout / "recipes/digits/data/test")
        shutil.copytree(checkout / "conf", _FOLDER / "conf", ignore=shutil.ignore_patterns("slurm", "grid*"))
        runs = json.dumps([{**options, **_STOPS[name]} for name, options in COMMANDS.items()])
        environment = {**os.environ, "PYTHONPATH": str(checkout)}
        subprocess.run([sys.executable, "-c", _PROGRAM, runs], cwd=_FOLDER, env=environment, check=True)
        for exp in _FOLDER.glob("exp/*"):
            _forget_the_machine(exp)
        with tarfile.open(archive, "w:xz") as stored:
            for part in ("conf", "data", "exp"):
                stored.add(
                    _FOLDER / part, part, filter=lambda entry: entry.replace(uname="", gname="", deep=False)
                )
    finally:
        shutil.rmtree(_FOLDER)


def _write_data(source):
    text = dict(line.split(" ", 1) for line in (source / "text").read_text().splitlines())
    files = sorted((source / "audio").iterdir(), key=lambda path: (path.stat().st_size, path.name))
    for name, chosen in {"train": files[:6], "dev": files[6:7], "test": files[7:9]}.items():
        folder = _FOLDER / DATA[name]
        folder.mkdir(parents=True)
        ids = sorted(Path(shutil.copy(path, folder)).stem for path in chosen)
        (folder / "text").write_text("".join(f"{key} {text[key]}\n" for key in ids))
        (folder / "utt2spk").write_text("".join(f"{key} {key}\n" for key in ids))
        (folder / "wav.scp").write_text("".join(f"{key} {DATA[name]}/{key}.ogg\n" for key in ids))


def _forget_the_machine(exp):
    shutil.rmtree(exp / "log", ignore_errors=True)
    for path in (exp / "environment.json", exp / "stamps/digests.json", exp / "stamps/orders.json"):
        path.unlink(missing_ok=True)
    for path in exp.glob("jobs.jsonl"):
        records = [json.loads(line) | {"host": "host"} for line in path.read_text().splitlines()]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
