import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import soundfile

from orchestrator.corpus.table import read_table
from orchestrator.scoring.alignment import score
from tests.inference import sherpa

ROOT = Path(__file__).parent.parent


def test_a_wheel_gives_a_working_directory_that_trains_the_default_recipe_for_sherpa_onnx(tmp_path):
    """The wheel goes into an environment of its own, which borrows only the dependencies from this one."""
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index"]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([*install, *tmp_path.glob("*.whl")], env=environment, check=True)
    (site,) = (tmp_path / "env/lib").glob("python*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(*command, cwd):
        done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    work = tmp_path / "my work"
    run(tmp_path / "env/bin/korch", "init", work, cwd=tmp_path)
    assert str(site) in run(python, "-c", "import orchestrator; print(orchestrator.__file__)", cwd=work)
    output = run(python, "-m", "snakemake", "--cores", "2", "--resources", "gpu=0", cwd=work)
    wer = (work / "exp/digits/decode_test/wer").read_text().splitlines()[0]
    assert wer in output and float(wer.split()[1]) <= 5

    output = run(tmp_path / "env/bin/korch", "export", "exp/digits", "out", "--sherpa-onnx", cwd=work)
    assert "--ctc.graph=out/sherpa-onnx/graph.fst" in output
    hear, test = sherpa.load(work / "out/sherpa-onnx"), work / "recipes/digits/data/test"
    heard = {path.stem: hear(*soundfile.read(path)).split() for path in test.glob("audio/*")}
    assert score(read_table(test / "text", str.split), heard).wer <= float(wer.split()[1]) + 0.5

    (work / "conf/fbank.conf").write_text("# mine\n")
    assert "kept " in run(tmp_path / "env/bin/korch", "init", work, cwd=tmp_path)
    assert (work / "conf/fbank.conf").read_text() == "# mine\n"
