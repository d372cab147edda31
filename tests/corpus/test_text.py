import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import score
from orchestrator.corpus.text import TextForm
from orchestrator.corpus.utterance import Utterance


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (TextForm(), "Cafe\u0301,\u00a0zee\u00adman\u200bnu", "Café, zeeman nu"),
        (TextForm(), "\u0645\u06cc\u200c\u0631", "\u0645\u06cc\u200c\u0631"),
        (TextForm("upper"), "één <unk> [noise]", "ÉÉN <unk> [noise]"),
        (TextForm("lower", "remove"), "«Zo\u2019n 'e-mail', -- 3.5 a/b?» <UNK>", "zo'n e-mail 3.5 a b <UNK>"),
    ],
)
def test_the_stated_normalisation(form, text, expected):
    assert form.words(text) == expected.split(" ")


@given(
    st.text(
        st.sampled_from([*"aAß1.,'-<>[] ", *"\u0301\u00c9\u0130\u0390\u2019\u00a0\u00ad\u200b"]), max_size=12
    ),
    st.builds(TextForm),
)
def test_training_and_scoring_see_the_same_words_in_either_unicode_form(text, form):
    words = form.words(text)
    (utterance,), vocabulary = form.apply(
        [Utterance("u", "s", tuple(unicodedata.normalize("NFD", text).split()))]
    )
    assert list(utterance.words) == words == form.words(" ".join(words))
    assert vocabulary == set(words)


def test_korch_score_normalises_both_sides(tmp_path, capsys):
    (tmp_path / "ref").write_text("u Ja, cafe\u0301\u00a0nu\n")
    (tmp_path / "hyp").write_text("u ja café nu\n")
    files = [str(tmp_path / "ref"), str(tmp_path / "hyp")]
    score.main(files)
    assert capsys.readouterr().out.startswith("%WER 33.33 [ 1 / 3")
    score.main([*files, "--text-case", "lower", "--punctuation", "remove"])
    assert capsys.readouterr().out.startswith("%WER 0.00 [ 0 / 3")
