# ruff: noqa: RUF001
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.cli import score
from orchestrator.corpus.text import TextForm, is_in_characters, join_unspaced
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


@pytest.mark.parametrize(
    "word",
    "col·legi ג׳ורג׳ צה״ל צה\"ל בית־ספר l'été п'ять EU:n e-mail क्षत्रिय-धर्म ดีๆ བོད་སྐད ٣٫٥ مى\u200c-ر".split(),  # noqa: SIM905
)
def test_a_mark_inside_a_word_does_not_split_it(word):
    assert TextForm(punctuation="remove").words(f"«{word}», ·") == [word]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("yes [noise]. (<UNK>,[Laughter]) !SIL", "yes [noise] <UNK> [Laughter] !SIL"),
        ("Ինչպե՞ս ես։ है। U.S.A. a—b", "ինչպես ես है u s a a b"),
        ("İyi Işık", "iyi ışık"),
        ("QAPI BAKI İÇİN", "qapı bakı için"),
        ("I was In İstanbul", "i was in istanbul"),
        ("他说：我用iPhone，马克·吐温[noise]。", "他 说 我 用 iphone 马 克 吐 温 [noise]"),
        ("コーヒーを飲む", "コ ー ヒ ー を 飲 む"),
        ("วันนี้น้ำดี", "วั น นี้ น้ำ ดี"),
        ("今天 天气 很 好", "今天 天气 很 好"),
        ("오늘은 날씨가", "오늘은 날씨가"),
    ],
)
def test_the_form_suits_the_script(text, expected):
    assert TextForm.of([text.split()], "lower", "remove").words(text) == expected.split()


def test_turkish_capitals_and_a_marker_beside_kept_punctuation():
    assert TextForm.of([["ışık"]], "upper", "keep").words("iyi ışık [noise].") == ["İYİ", "IŞIK", "[noise]."]


@pytest.mark.parametrize("text", ["我用iPhone X打电话，ok。", "วันนี้ดี", "好[noise]好"])
def test_text_without_spaces_is_joined_as_it_was_written(text):
    words = TextForm(unspaced=True).words(text)
    assert join_unspaced(words) == text
    assert is_in_characters([words]) and is_in_characters([text.split()])


@given(
    st.text(
        st.sampled_from([*"aAI今·ß1.,'-<>[] ", *"\u0301\u00c9\u0130\u0390\u2019\u00a0\u00ad\u200b"]),
        max_size=12,
    ),
    st.builds(
        TextForm,
        turkic=st.booleans(),
        unspaced=st.booleans(),
        case=st.sampled_from(["keep", "lower"]),
        punctuation=st.sampled_from(["keep", "remove"]),
    ),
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
