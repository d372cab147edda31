"""Models and egs are read as Kaldi wrote them, and written so that Kaldi reads the same."""

import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.kaldi.nnet3.acceptors import read_den_fst
from orchestrator.kaldi.nnet3.cegs import parse_example, read_entries
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.weights import describe, tensors_of, with_tensors
from orchestrator.objectives.nnet3.batches import grouped, shuffled
from orchestrator.objectives.nnet3.rules import MinibatchSizes, dropout_at
from tests.objectives.nnet3.networks import cnn_tdnn, run

FEATURES = "ark:cd {}/../kaldi-an4 && head -2 data/test_hires/feats.scp | copy-feats scp:- ark:- |"


@pytest.mark.parametrize("binary", [True, False])
def test_a_model_is_the_same_to_kaldi_after_a_round_trip(chain_an4, tdnn, kaldi, tmp_path, binary):
    kaldi(f"nnet3-am-copy --binary={str(binary).lower()} {tdnn}/final.mdl before.mdl")
    model = read_nnet3(tmp_path / "before.mdl")
    model = with_tensors(model, tensors_of(model, describe(model, 3)))
    (tmp_path / "after.mdl").write_bytes(model.encode(binary=binary))
    ivectors = "--online-ivectors=scp:exp/nnet3/ivectors_test/ivector_online.scp --online-ivector-period=10"
    compute = f"cd {chain_an4}; nnet3-compute --use-gpu=no {ivectors} {tmp_path}/%s.mdl"
    compute += f" '{FEATURES.format(chain_an4)}' ark,t:-"
    assert kaldi("nnet3-am-info after.mdl") == kaldi("nnet3-am-info before.mdl")
    before, after = (
        np.array([word for word in kaldi(compute % name).split() if word[-1].isdigit()], float)
        for name in ("before", "after")
    )
    assert len(before) > 10_000
    np.testing.assert_allclose(after, before, atol=1e-4)


@pytest.fixture(scope="module")
def cnn(tmp_path_factory, kaldi_env):
    """A raw model with every kind of field, binary and text."""
    directory = tmp_path_factory.mktemp("cnn")
    (directory / "config").write_text(cnn_tdnn())
    run("nnet3-init config binary; nnet3-copy --binary=false binary text", directory, kaldi_env)
    return directory


@pytest.mark.parametrize("form", ["binary", "text"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_raw_cnn_is_written_in_either_form(cnn, kaldi, tmp_path, form, binary):
    (tmp_path / "written").write_bytes(read_nnet3(cnn / form).encode(binary=binary))
    assert kaldi("nnet3-copy --binary=false written -") == (cnn / "text").read_text()


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("LogSoftmaxComponent>", "SigmoidComponent>", "output-xent.log-softmax is a SigmoidComponent"),
        ("Scale(0.66, attention.batchnorm)", "IfDefined(attention.batchnorm)", "descriptor IfDefined"),
        ("Scale(0.66, attention.batchnorm)", "Offset(tdnnf.noop, -3)", "is recurrent"),
        ("<NumLeftInputsRequired> 2", "<NumLeftInputsRequired> 0", "attention has num-left-inputs-required"),
        ("name=ivector dim=16", "name=ivector dim=17", "ivector-linear' does not fit its input"),
    ],
)
def test_what_korch_cannot_run_is_named(cnn, tmp_path, old, new, named):
    text = (cnn / "text").read_text()
    assert old in text
    (path := tmp_path / "model").write_text(text.replace(old, new))
    with pytest.raises(InputError, match=f"{path}: .*{named}"):
        read_nnet3(path)


@given(form=st.sampled_from(["binary", "text"]), place=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_a_cut_model_is_refused_and_a_damaged_one_never_crashes(cnn, form, place, byte):
    content, path = (cnn / form).read_bytes(), cnn / "damaged"
    # Cubed, as most of the structure comes early.
    at = int(place**3 * len(content))
    path.write_bytes(content[:at])
    with pytest.raises(InputError, match="damaged: "):
        read_nnet3(path)
    path.write_bytes(content[:at] + bytes([byte]) + content[at + 1 :])
    with contextlib.suppress(InputError):
        read_nnet3(path)


@given(place=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_a_cut_example_is_refused_and_a_damaged_one_never_crashes(chain_an4, place, byte):
    entry = next(read_entries(chain_an4 / "expected/constrained.cegs"))
    content, at = entry.content, int(place * (len(entry.content) - 30))
    with pytest.raises(InputError, match=f"constrained.cegs: .* in the example {entry.key}"):
        parse_example(entry._replace(content=content[:at]), 240)
    with contextlib.suppress(InputError):
        parse_example(entry._replace(content=content[:at] + bytes([byte]) + content[at + 1 :]), 240)


def test_cut_or_foreign_inputs_are_named(tdnn, tmp_path):
    (cut := tmp_path / "cut").write_bytes((tdnn / "egs/combine.cegs").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"cut: .*ends inside example"):
        list(read_entries(cut))
    with pytest.raises(InputError, match="the tree has 240 pdfs, and the model's has 200"):
        parse_example(next(read_entries(cut)), 200)
    with pytest.raises(InputError, match=r"den\.fst: its labels are not those of the model's 200 pdfs"):
        read_den_fst(tdnn / "den.fst", 200)
    cut.write_bytes((tdnn / "den.fst").read_bytes()[:-100])
    with pytest.raises(InputError, match="cut: this is not a whole FST"):
        read_den_fst(cut, 240)


@pytest.mark.parametrize("sizes", ["16,8", "64,1:32", "160=32,5/80=64"])
def test_minibatches_have_kaldis_sizes(tdnn, kaldi, sizes):
    egs = tdnn / "egs/combine.cegs"
    merged = kaldi(
        f"nnet3-chain-merge-egs --minibatch-size={sizes} ark:{egs} ark,t:- | grep -o '<NumSeq.*<Label'"
    )
    expected = sorted((int(line.split()[1]), int(line.split()[3])) for line in merged.splitlines())
    groups = grouped(shuffled(read_entries(egs), 10, np.random.default_rng(0)), MinibatchSizes.parse(sizes))
    assert sorted((len(group), group[0].output_frames) for group in groups) == expected


def test_the_shuffle_holds_only_its_buffer():
    source = iter(range(1000))
    stream = shuffled(source, 50, np.random.default_rng(0))
    first = next(stream)
    assert source.__length_hint__() == 1000 - 51
    order = [first, *stream]
    assert sorted(order) == list(range(1000)) != order


def test_a_dropout_schedule():
    assert dropout_at("0,0@0.20,0.5@0.50,0", 0.35) == [("*", pytest.approx(0.25))]
    assert dropout_at("0,0.4,0 tdnnf1*=0.1,0.3", 0.75) == [
        ("*", pytest.approx(0.2)),
        ("tdnnf1*", pytest.approx(0.25)),
    ]
    for bad in ("0.1", "0,0.5@0.6,0.1@0.3,0", "0,2,0", "0,x"):
        with pytest.raises(ValueError, match="should be like"):
            dropout_at(bad, 0)
