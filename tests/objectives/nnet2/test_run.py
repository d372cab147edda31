import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from orchestrator.errors import KorchError
from orchestrator.features.given import GivenFeatures
from orchestrator.kaldi.alignments import read_alignments
from orchestrator.kaldi.nnet2 import read_nnet2
from orchestrator.staleness.run import Run
from tests.kaldi.archives import read_matrices

CHANCE = -np.log(728)
DECODING = {"graph": "exp/tri3/graph", "test": "data/test", "lm_weights": 10, "max_active": 200}


def dev_objective(output):
    return float(re.findall(r"dev objective (\S+)", output)[-1])


def test_the_command_gives_the_same_model_on_two_slots_as_a_stopped_run_on_one(kaldi_project, kaldi):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "KORCH_LOCK_DIR": str(Path("locks").absolute())}
    Path("conf").mkdir()
    Path("conf/fbank.conf").write_text("--for-kaldi-only=true\n")
    command = [
        sys.executable,
        "-m",
        "orchestrator",
        "nnet2",
        *kaldi_project.arguments(cores=2, num_threads=2),
    ]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "moves training to the CPU" in done.stderr, done.stderr
    assert dev_objective(done.stderr) > CHANCE + 0.2
    info = kaldi(f"nnet-am-info {Path('exp/nnet/final.mdl').absolute()}")
    assert info.count("PnormComponent") == 2 and "SumGroupComponent, input-dim=800, output-dim=728" in info
    assert Path("exp/nnet/tree").read_bytes() == Path("exp/tri3_ali/tree").read_bytes()

    again = {"exp": "exp/again", "egs_dir": "exp/nnet/egs"}
    assert "combine.all" not in kaldi_project.run(**again, exit_stage=4)
    kaldi_project.run(**again)
    ours, theirs = (Path(f"exp/{name}/jobs.jsonl").read_text().count("\n") for name in ("again", "nnet"))
    assert ours == theirs
    assert Path("exp/again/final.mdl").read_bytes() == Path("exp/nnet/final.mdl").read_bytes()
    assert "egs.all" not in kaldi_project.run(stage=1)
    assert Path("exp/again/final.mdl").read_bytes() == Path("exp/nnet/final.mdl").read_bytes()
    assert kaldi_project.run() == []


def test_kaldis_model_is_decoded_as_kaldi_decodes_it_and_can_be_trained_on(kaldi_project, an4, capsys):
    own = {"init_model": an4 / "exp/nnet2/final.mdl", "mix_up": None}
    kaldi_project.run(**own, **DECODING, num_epochs=0)
    ours = Path("exp/nnet/decode_test/hyp.txt").read_text().splitlines()
    theirs = (an4 / "exp/nnet2/decode/hyp_10_0.0.txt").read_text().splitlines()
    assert len(ours) == 2 and set(ours) <= {line.strip() for line in theirs}
    assert Path("exp/nnet/decode_test/wer").read_text().startswith("%WER")
    output = capsys.readouterr().err
    assert dev_objective(output) > -1 and "these have no effect: splice_indexes" in output
    before, after = read_nnet2(own["init_model"]), read_nnet2(Path("exp/nnet/final.mdl"))
    assert all(np.array_equal(tensor, after.tensors[name]) for name, tensor in before.tensors.items())

    tiny = an4 / "expected/nnet2_tiny/final.mdl"
    kaldi_project.run(init_model=tiny, exp="exp/more", egs_dir="exp/nnet")
    before, after = read_nnet2(tiny), read_nnet2(Path("exp/more/final.mdl"))
    assert after.shape["layers"] == before.shape["layers"] and sum(after.shape["mixtures"]) == 800
    assert not np.allclose(after.tensors["layers.0.weight"], before.tensors["layers.0.weight"])
    assert dev_objective(capsys.readouterr().err) > CHANCE + 0.2


def test_inputs_are_kaldis_and_changes_to_them_are_noticed(kaldi_project, kaldi, tmp_path):
    ivectors = ",".join(map(kaldi_project.write_ivectors, ("train", "test")))
    flags = {**DECODING, "online_ivector_dir": ivectors, "cmvn_opts": "--norm-vars=true", "beam": 5}
    kaldi_project.run(**flags)
    assert read_nnet2(Path("exp/nnet/final.mdl")).shape["ivector_dim"] == 3
    kaldi(
        f"cd {kaldi_project.directory} && apply-cmvn $(cat exp/nnet/cmvn_opts) "
        "--utt2spk=ark:data/test/utt2spk "
        "scp:data/test/cmvn.scp scp:data/test/feats.scp ark:- | paste-feats --length-tolerance=10 ark:- "
        f"'ark:subsample-feats --n=-10 scp:exp/ivectors_test/ivector_online.scp ark:-|' ark:{tmp_path}/in.ark"
    )
    features = GivenFeatures(Path("exp/nnet/features/test"), "speaker", True)
    for row, (_, theirs) in zip(range(2), read_matrices(tmp_path / "in.ark"), strict=True):
        np.testing.assert_allclose(features[row], theirs, atol=1e-4)

    def pending():
        return set(kaldi_project.plan(**flags).survey().pending)

    for path in Path().rglob("*"):
        path.touch()
    assert pending() == set()
    kaldi_project.write_ivectors("test", seed=1)
    assert {"given.test", "forward.test"} <= pending() and "forward.dev" not in pending()
    with Path("exp/tri3/graph/words.txt").open("a") as words:
        words.write("MORE 999\n")
    assert {"graph", "search.dev.1_of_1"} <= pending() and "train.last" not in pending()
    ali = Path("exp/tri3_ali/ali.1.gz")
    ali.write_bytes(gzip.compress(gzip.decompress(ali.read_bytes()) + b"other 3\n"))
    assert {"egs.all", "train.last", "export.nnet2"} <= pending() and "given.train" not in pending()
    kaldi_project.write_ivectors("test", period=5)
    with pytest.raises(KorchError, match="i-vectors, one for every 10"):
        kaldi_project.run(**flags)
    assert Path("exp/nnet/previous/1/final.mdl").exists()


def test_missing_and_misfitting_alignments_are_counted_and_named(kaldi_project, capsys):
    ali = Path("exp/tri3_ali/ali.1.gz")
    found = dict(read_alignments(ali))
    missing, short = (line.split()[0] for line in Path("data/train/text").read_text().splitlines()[:2])
    del found[missing]
    found[short] = found[short][:-2]
    ali.write_bytes(
        gzip.compress("".join(f"{key} {' '.join(map(str, ids))}\n" for key, ids in found.items()).encode())
    )
    kaldi_project.run(exit_stage=0)
    assert "2 of 18 train utterances cannot be examples" in capsys.readouterr().err
    listing = Path("exp/nnet/egs/train.left_out.tsv").read_text()
    assert f"{missing}\tit has no alignment" in listing and f"{short}\tits alignment has" in listing


def test_files_that_do_not_fit_are_refused_before_training(kaldi_project, kaldi, an4):
    def refused(message, **flags):
        with pytest.raises(KorchError, match=message):
            kaldi_project.run(**flags)
        assert not Path("exp/nnet/train").exists()

    refused("no graph to decode", test="data/test")
    refused("no i-vectors for", **DECODING, online_ivector_dir=kaldi_project.write_ivectors("train"))
    Path("exp/kaldi").mkdir()
    Path("exp/kaldi/final.mdl").write_bytes((an4 / "exp/nnet2/final.mdl").read_bytes()[:-100])
    refused("would overwrite exp/kaldi/final.mdl", exp="exp/kaldi")
    refused("not a whole Kaldi model", init_model="exp/kaldi/final.mdl")
    graph = Path("exp/tri3/graph/HCLG.fst").absolute()
    kaldi(
        f"fstprint {graph} | awk '$3 > 3000 {{$3 += 6}} 1' | fstcompile > other.fst && cp other.fst {graph}"
    )
    refused("made for another tree", **DECODING)
    kaldi(f"gmm-init-mono {an4}/data/lang/topo 3 {Path('exp/tri3_ali/final.mdl').absolute()} tree")
    refused("no path through the HMMs")
    refused("trained for another tree", init_model=an4 / "exp/nnet2/final.mdl")
    with pytest.raises(KorchError, match="Add train=DIR lang=DIR ali=DIR"):
        Run(kaldi_project.plan().options.model_copy(update={"ali": None}))
