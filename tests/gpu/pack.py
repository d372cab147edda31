"""Packs the source, the wheels that a GPU host lacks and some real speech. `bundle.sh` calls it."""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
import zipfile
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.gpu.install import HOST_PACKAGES
from tests.gpu.speech import CORPUS, cut_corpus
from tests.needs import data_folder
from tests.objectives.nnet3.recipe import TDNN, bring

ROOT = Path(__file__).parents[2]
MOST_BYTES = 55_000_000
SPEECH_BYTES = {"train-clean-5": 18_500_000, "dev-tune": 1_000_000, "dev-clean-2": 1_500_000}
# Of each of two archives of Kaldi's chain egs.
CHAIN_CHUNKS = 100
# They are large, and are imported only for audio that libsndfile cannot read, and to learn subwords.
LEFT_OUT = {"av", "sentencepiece"}
FOR_TESTS = ["hypothesis", "pytest-xdist"]
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 32))]
# Snakemake's scheduler needs PuLP, whose wheel has a solver for each of six platforms.
OTHER_SOLVERS = re.compile(r"pulp/solverdir/cbc/(?!linux/i64/)")

CREDIT = """\
This is a part of Mini LibriSpeech (www.openslr.org/31), coded as Opus. LibriSpeech is by Vassil Panayotov,
Guoguo Chen, Daniel Povey and Sanjeev Khudanpur, under CC BY 4.0: see LICENSE.TXT.
cmudict.dict is a part of the CMU Pronouncing Dictionary: see cmudict.LICENSE.
"""


def needed(requirements, python):
    """All that these bring with them and the host lacks, in the versions that are installed here."""
    found, seen = {}, set()
    waiting = [Requirement(each) for each in requirements]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras}:
            if name in {*HOST_PACKAGES, *LEFT_OUT} or (name, extra) in seen:
                continue
            seen.add((name, extra))
            found[name] = distribution(name)
            there = {"python_version": python, "python_full_version": f"{python}.0", "extra": extra}
            further = map(Requirement, found[name].requires or [])
            waiting += [each for each in further if not each.marker or each.marker.evaluate(there)]
    return found


def gather_wheels(folder, python):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    pure, compiled = [], []
    for name, installed in needed([*dependencies, *FOR_TESTS], python).items():
        (pure if "-none-any" in installed.read_text("WHEEL") else compiled).append(
            f"{name}=={installed.version}"
        )
    pip, quietly = [sys.executable, "-m", "pip"], ["--quiet", "--no-deps"]
    # `wheel` also builds those that are published only as source.
    subprocess.run([*pip, "wheel", *quietly, "--wheel-dir", folder, *pure], check=True)
    host = [
        "--only-binary=:all:",
        f"--python-version={python}",
        *(f"--platform={each}" for each in PLATFORMS),
    ]
    subprocess.run([*pip, "download", *quietly, *host, "--dest", folder, *compiled], check=True)
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True
    )
    for wheel in folder.glob("[Pp]u[Ll][Pp]-*.whl"):
        drop_from_zip(wheel, OTHER_SOLVERS)


def drop_from_zip(path, pattern):
    with zipfile.ZipFile(path) as whole:
        kept = [(entry, whole.read(entry)) for entry in whole.infolist() if not pattern.match(entry.filename)]
    with zipfile.ZipFile(path, "w") as smaller:
        for entry, content in kept:
            smaller.writestr(entry, content)


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def pack_source(path):
    """The working tree as it is, with changes that are not committed."""
    with tarfile.open(path, "w:gz") as archive:
        for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
            if (ROOT / name).is_file():
                archive.add(ROOT / name, f"source/{name}")


def pack_speech(corpus, path):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w:gz", compresslevel=6) as archive:
        part = Path(scratch, "part")
        cut_corpus(corpus, part, SPEECH_BYTES)
        for licence in ("LICENSE.TXT", "cmudict.LICENSE"):
            shutil.copyfile(corpus / licence, part / licence)
        (part / "README.txt").write_text(CREDIT)
        archive.add(part, f"data/{CORPUS}")


def pack_chain_egs(data, path):
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(path, "w:gz") as archive:
        bring(data / TDNN, Path(scratch), chunks=CHAIN_CHUNKS)
        shutil.copyfile(data / "corpora/an4/LICENSE", Path(scratch, "AN4.LICENSE"))
        archive.add(scratch, f"data/{TDNN}")


def main(directory, python="3.12"):
    target, data = Path(directory), data_folder(CORPUS)
    if not (data and (data / TDNN).is_dir()):
        sys.exit(f"the bundle needs real speech. Set KORCH_TEST_DATA to the folder with {CORPUS} and {TDNN}.")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        sys.exit(f"{target} exists already. Remove it, or name a new directory.")
    if not re.fullmatch(r"3\.\d+", python):
        sys.exit(f"{python} is no version of Python. Give one such as 3.12.")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        pack_source(draft / "source.tar.gz")
        pack_speech(data / CORPUS, draft / "speech.tar.gz")
        pack_chain_egs(data, draft / "chain.tar.gz")
        gather_wheels(draft / "wheels", python)
        shutil.copy(ROOT / "tests/gpu/on-host.sh", draft / "run.sh")
        shutil.copy(ROOT / "tests/gpu/install.py", draft)
        (draft / "python-version").write_text(f"{python}\n")
        (draft / "commit").write_text(git("describe", "--always", "--dirty"))
        size = sum(path.stat().st_size for path in draft.rglob("*") if path.is_file())
        if size > MOST_BYTES:
            sys.exit(
                f"the bundle would take {size / 1e6:.1f} MB, of {MOST_BYTES / 1e6:g}. Lower SPEECH_BYTES."
            )
        draft.chmod(0o755)
        shutil.copytree(draft, target, dirs_exist_ok=True)
    print(f"{target} has {size / 1e6:.1f} MB. Copy it to the host, and there run: {target.name}/run.sh OUT")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError as error:
        sys.exit(f"the bundle was not made, because this failed: {' '.join(map(str, error.cmd[:5]))} ...")
