from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from orchestrator.corpus.table import read_table
from orchestrator.decode.posteriors import read_shard
from orchestrator.errors import KorchError
from orchestrator.features.given import GivenFeatures
from orchestrator.inference import Transcriber, export_model

DECODING = {"graph": "exp/tri3/graph", "test": "data/test", "lm_weights": 10, "word_insertion_penalties": 0}


def test_kaldis_model_gives_kaldis_word_times_from_features_and_from_audio(kaldi_project, an4, kaldi):
    kaldi_project.run(init_model=an4 / "exp/nnet2/final.mdl", num_epochs=0, mix_up=None, **DECODING)
    export_model("exp/nnet", "out", mfcc_config=an4 / "conf/mfcc_hires.conf")
    found = Transcriber("out").data_dir("data/test", times=True)
    assert {each.id: each.words for each in found} == read_table(
        Path("exp/nnet/decode_test/hyp.txt"), str.split
    )

    ctm = kaldi(
        f"cd {kaldi_project.directory} && apply-cmvn --utt2spk=ark:data/test/utt2spk scp:data/test/cmvn.scp "
        "scp:data/test/feats.scp ark:- | nnet-latgen-faster --beam=15 --lattice-beam=1 exp/nnet/final.mdl "
        "exp/tri3/graph/HCLG.fst ark:- ark:- | lattice-1best --acoustic-scale=0.1 ark:- ark:- | "
        "lattice-align-words data/lang/phones/word_boundary.int exp/nnet/final.mdl ark:- ark:- | "
        "nbest-to-ctm ark:- -"
    )
    theirs = [(float(row[2]), float(row[2]) + float(row[3])) for row in map(str.split, ctm.splitlines())]
    np.testing.assert_allclose([span for each in found for span in each.times], theirs, atol=0.011)

    audio = an4 / read_table(an4 / "data/test_hires/wav.scp", str)[found[0].id]
    (heard,) = Transcriber("out").files(audio, times=True, nbest=5)
    assert heard.words == found[0].words
    np.testing.assert_allclose(heard.times, found[0].times, atol=0.1)
    assert len(heard.nbest) == 5 and 0.5 < max(heard.confidences) <= 1
    other = next(word for words, _ in heard.nbest for word in words if word not in heard.words)
    (favoured,) = Transcriber("out", words=[other], boost=1e4).files(audio, times=True)
    assert other in favoured.words
    with pytest.raises(KorchError, match="can only favour single words that it has"):
        Transcriber("out", words=["KORCH"])
    with pytest.raises(KorchError, match=r"ready-made features.*--mfcc-config"):
        list(Transcriber("exp/nnet").files(audio))
    with pytest.raises(KorchError, match="have 13 dimensions, and the model takes 40"):
        list(Transcriber("exp/nnet", mfcc_config=an4 / "conf/mfcc.conf").files(audio))


def test_a_mixed_up_model_with_ivectors_is_exported_also_as_onnx(kaldi_project):
    Path("data/lang/phones/word_boundary.int").unlink()
    ivectors = ",".join(map(kaldi_project.write_ivectors, ("train", "test")))
    kaldi_project.run(online_ivector_dir=ivectors, cmvn_opts="--norm-vars=true", max_active=50, **DECODING)
    export_model("exp/nnet", "out", onnx=True)
    transcriber = Transcriber("out")
    found = transcriber.data_dir("data/test", online_ivector_dir="exp/ivectors_test")
    assert {each.id: each.words for each in found} == read_table(
        Path("exp/nnet/decode_test/hyp.txt"), str.split
    )
    with pytest.raises(KorchError, match="takes i-vectors"):
        transcriber.data_dir("data/test")
    with pytest.raises(KorchError, match="cannot give word times"):
        transcriber.data_dir("data/test", times=True, online_ivector_dir="exp/ivectors_test")

    session = onnxruntime.InferenceSession("out/model.onnx")
    features = GivenFeatures(Path("exp/nnet/features/test"), "speaker", True)
    for key, scores in read_shard(Path("exp/nnet/decode_test/shards"), 0, 1):
        (exported,) = session.run(None, {"features": features[features.ids.index(key)]})
        np.testing.assert_allclose(exported, scores, atol=1e-3)
