import gzip
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.kaldi.alignments import alignment_files, read_alignments
from orchestrator.kaldi.hclg import read_graph
from orchestrator.kaldi.nnet2 import Nnet2, read_nnet2, write_nnet2
from orchestrator.kaldi.stream import BINARY_MARK, encode
from orchestrator.kaldi.transitions import HmmState, TransitionModel, read_transition_model

CHAIN_HMM = [HmmState(0, 1, [(0, 0.5), (1, 0.5)]), HmmState(-1, -1, [])]
ONE_PHONE = TransitionModel([CHAIN_HMM], {1: 0}, [(1, 0, 0, 1)], np.log([1, 0.5, 0.5], dtype=np.float32))


def table(path):
    return {key: list(map(int, rest)) for key, *rest in map(str.split, path.read_text().splitlines())}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "scratch"


@pytest.fixture(scope="module")
def smallest(scratch):
    layer = {"splice": [-1, 1], "dim": 4, "output_dim": 2, "kind": "pnorm", "p": 2.0, "normalise": True}
    dims = {"feature_dim": 2, "ivector_dim": 1, "lda_dim": 2}
    shape = {**dims, "splice": [0, 1], "layers": [layer], "mixtures": [1, 2]}
    sizes = {"lda": (2, 3), "layers.0": (4, 4), "output": (3, 2)}
    tensors = {f"{name}.weight": np.ones(size) for name, size in sizes.items()}
    tensors |= {f"{name}.bias": np.ones(size[0]) for name, size in sizes.items()}
    tensors |= {"scales": np.full(3, 2.0), "priors": np.full(2, 0.5)}
    write_nnet2(scratch, Nnet2(ONE_PHONE, shape, tensors), 0.1, {"Alpha": 4.0})
    assert read_nnet2(scratch).shape == shape
    return scratch.read_bytes()


@pytest.mark.parametrize("name", ["exp/tri3_ali/final.mdl", "expected/nnet2_tiny/final.txt.mdl"])
def test_transition_ids_have_kaldis_pdfs(an4, name):
    model = read_transition_model(an4 / name)
    expected = table(an4 / "expected/ali/tid_to_pdf.txt")
    assert {str(number): [pdf] for number, pdf in enumerate(model.ids.pdf) if number} == expected
    assert (model.num_ids, model.num_pdfs) == (5494, 728)


def test_a_transition_model_is_written_byte_for_byte_as_kaldi_does(an4):
    path = an4 / "exp/tri3_ali/final.mdl"
    assert path.read_bytes().startswith(BINARY_MARK + read_transition_model(path).encode())


def test_self_loops_can_have_pdfs_of_their_own(kaldi, tmp_path):
    (tmp_path / "binary").write_bytes(BINARY_MARK + ONE_PHONE.encode())
    kaldi("copy-transition-model --binary=false binary text")
    assert read_transition_model(tmp_path / "text").ids.pdf.tolist() == [0, 1, 0]


def test_alignments_and_the_probabilities_from_them_are_kaldis(an4, kaldi, tmp_path):
    ali = an4 / "exp/tri3_ali"
    model = read_transition_model(ali / "final.mdl")
    found = {key: ids for path in alignment_files(ali) for key, ids in read_alignments(path)}
    assert sum(map(len, found.values())) == 252_734 and all(map(model.allows, found.values()))
    for key, pdfs in table(an4 / "expected/ali/pdf_ids_first5.txt").items():
        assert model.ids.pdf[found[key]].tolist() == pdfs
        assert not model.allows(found[key][::-1]) and not model.allows(found[key] + 5494)

    tiny = an4 / "expected/nnet2_tiny/final.mdl"
    kaldi(f"nnet-train-transitions {tiny} 'ark:gunzip -c {ali}/ali.1.gz|' new.mdl")
    counts = np.bincount(
        np.concatenate([ids for _, ids in read_alignments(ali / "ali.1.gz")]), minlength=5495
    )
    ours, theirs = (
        read_transition_model(tiny).reestimated(counts),
        read_transition_model(tmp_path / "new.mdl"),
    )
    np.testing.assert_allclose(ours.log_probabilities, theirs.log_probabilities, atol=1e-5)


@given(
    st.dictionaries(st.from_regex(r"[a-zé0-9-]{1,8}", fullmatch=True), st.lists(st.integers(0, 10**8))),
    st.data(),
)
def test_alignments_are_read_in_both_forms_and_a_cut_one_never(scratch, alignments, data):
    entries = [
        f"{key} ".encode() + BINARY_MARK + encode(len(ids), *ids)
        if data.draw(st.booleans())
        else f"{key} {' '.join(map(str, ids))} \n".encode()
        for key, ids in alignments.items()
    ]
    scratch.write_bytes(gzip.compress(b"".join(entries)))
    assert {key: ids.tolist() for key, ids in read_alignments(scratch)} == alignments
    if entries:
        scratch.write_bytes(
            gzip.compress(b"".join(entries)[: -data.draw(st.integers(1, len(entries[-1]) - 1))])
        )
        with pytest.raises(InputError, match="no whole alignment"):
            list(read_alignments(scratch))


def test_a_missing_or_cut_alignment_file_is_named(kaldi_project):
    ali = kaldi_project.directory / "exp/tri3_ali"
    (ali / "ali.2.gz").write_bytes((ali / "ali.2.gz").read_bytes()[:5000])
    with pytest.raises(InputError, match=r"ali\.2\.gz: it is cut short"):
        list(read_alignments(ali / "ali.2.gz"))
    (ali / "ali.2.gz").unlink()
    with pytest.raises(InputError, match=r"ali\.2\.gz: no such file"):
        alignment_files(ali)


def test_text_and_binary_models_are_alike(an4):
    binary, text = (read_nnet2(an4 / "expected/nnet2_tiny" / name) for name in ("final.mdl", "final.txt.mdl"))
    assert binary.shape == text.shape and [each["splice"] for each in text.shape["layers"]] == [
        [0],
        [-1, 2],
        [-3, 3],
    ]
    for name, tensor in binary.tensors.items():
        np.testing.assert_allclose(text.tensors[name], tensor, rtol=1e-6)


def test_a_model_that_is_cut_anywhere_is_refused(an4, smallest, scratch):
    text = (an4 / "expected/nnet2_tiny/final.txt.mdl").read_bytes()
    for content in [
        *(smallest[:end] for end in range(len(smallest))),
        *(text[:end] for end in (900, 200_000, -4)),
    ]:
        scratch.write_bytes(content)
        with pytest.raises(InputError, match=r"not a whole Kaldi model.*Copy it again"):
            read_nnet2(scratch)


@given(st.data())
def test_a_garbled_model_raises_nothing_but_an_input_error(smallest, scratch, data):
    for _ in range(10):
        content = bytearray(smallest)
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
        scratch.write_bytes(content)
        with suppress(InputError):
            read_nnet2(scratch)


def test_other_kinds_of_model_are_named(an4, kaldi, tmp_path, smallest):
    gmm = an4 / "exp/tri3_ali/final.mdl"
    (tmp_path / "config").write_text("input-node name=input dim=728\noutput-node name=output input=input\n")
    kaldi(f"nnet3-init config raw && nnet3-am-init {gmm} raw nnet3")
    (tmp_path / "odd").write_bytes(smallest.replace(b"PnormComp", b"MaxoutComp"))
    causes = {gmm: "a GMM", "raw": "a raw nnet3", "nnet3": "an nnet3 model", "odd": "no MaxoutComponent"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_nnet2(tmp_path / name)


def test_a_graph_is_read_in_either_layout_and_fits_only_its_tree(an4, kaldi, tmp_path):
    path, ali = an4 / "exp/tri3/graph/HCLG.fst", an4 / "exp/tri3_ali"
    graph, model = read_graph(path), read_transition_model(ali / "final.mdl")
    kaldi(f"fstconvert --fst_type=vector {path} vector.fst")
    assert graph.fits(model) and np.array_equal(read_graph(tmp_path / "vector.fst").arcs, graph.arcs)

    kaldi(f"gmm-init-mono {an4}/data/lang/topo 3 mono.mdl tree")
    assert not graph.fits(read_transition_model(tmp_path / "mono.mdl"))
    # A tree with one more leaf has all the graph's ids, most of them with another meaning.
    larger = TransitionModel(model.hmms, model.hmm_of_phone, sorted([*model.states, model.states[500]]), None)
    assert not graph.fits(larger)

    (tmp_path / "cut.fst").write_bytes(path.read_bytes()[:-16])
    with pytest.raises(InputError, match="not a whole decoding graph"):
        read_graph(tmp_path / "cut.fst")
