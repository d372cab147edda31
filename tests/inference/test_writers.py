import html
import json
from itertools import pairwise

import av
import pytest
import srt
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.decode.nbest import Alternative
from orchestrator.errors import KorchError
from orchestrator.inference import Transcript, format_transcript
from orchestrator.inference.subtitles import cues
from orchestrator.inference.transcript import Segment

MARKUP = ["<unk>", "<i>", "</i>", "R&D", "&amp;", "-->", r"{\an8}", r"a\Nb", "42", "NOTE", "WEBVTT", '"']


def said(words, pauses=None, seconds=0.3, start=0.0, unspaced=False):
    """`pauses` come before the words of those numbers."""
    times = []
    for number in range(len(words)):
        start += (pauses or {}).get(number, 0)
        times.append((start, start := start + seconds))
    return Transcript("talk", words, times, unspaced, [0.5] * len(words))


def from_srt(transcript):
    return [
        (each.start.total_seconds(), each.end.total_seconds(), each.content.replace("\u2060", ""))
        for each in srt.parse(format_transcript(transcript, "srt"))
    ]


def from_vtt(transcript):
    def seconds(stamp):
        return srt.srt_timestamp_to_timedelta(stamp).total_seconds()

    captions = webvtt.from_string(format_transcript(transcript, "vtt"))
    return [(seconds(each.start), seconds(each.end), html.unescape(each.text)) for each in captions]


WORDS = st.sampled_from(MARKUP) | st.text("aeiouäß<>&-;{}\\.,", min_size=1, max_size=20)


@given(
    st.lists(WORDS, max_size=60),
    st.dictionaries(st.integers(0, 60), st.floats(0, 3), max_size=12),
    st.sampled_from([0, 0.03, 0.3, 1.5]),
    st.sampled_from([0, 3595.5]),
)
def test_public_parsers_read_back_every_word_in_cues_of_the_usual_size(words, pauses, seconds, start):
    transcript = said(words, pauses, seconds, start)
    found = from_srt(transcript)
    assert found == from_vtt(transcript)
    assert [word for *_, text in found for word in text.split()] == words
    assert all(one[1] <= other[0] for one, other in pairwise(found))
    times = iter(transcript.times)
    for first, last, text in found:
        assert 0 < last - first < 7.002 and text.count("\n") < 2 and max(map(len, text.split("\n"))) <= 42
        own = [next(times) for _ in text.split()]
        assert first == pytest.approx(own[0][0], abs=0.05) and last > own[-1][1] - 0.002
        assert all(other[0] - one[1] < 0.8 for one, other in pairwise(own))


def test_a_player_shows_markup_as_text(tmp_path):
    # FFmpeg hands braces on to ASS, which hides whatever stands between them.
    words = [word for word in MARKUP if "{" not in word]
    (tmp_path / "a.srt").write_text(format_transcript(said(words), "srt"))
    with av.open(tmp_path / "a.srt") as container:
        shown = [each.dialogue.decode() for packet in container.demux() for each in packet.decode()]
    assert " ".join(shown).replace("\u2060", "").split() == words


def test_cues_break_at_the_longest_pause_and_stay_long_enough_to_read():
    words = "we had been walking for most of the day when at last the lights of the town came into view yes"
    found = from_srt(said(words.split(), {4: 0.1, 9: 0.3, 20: 2}))
    assert [text for *_, text in found] == [
        "we had been walking for most of the day",
        "when at last the lights\nof the town came into view",
        "yes",
    ]
    assert found[0][1] == found[1][0] and found[2][1] - found[2][0] == pytest.approx(1)


def test_unspaced_text_has_half_as_many_characters_and_no_line_begins_with_a_stop():
    text = "今天天气很好我们去公园。" * 9
    lines = [
        line for *_, cue in from_vtt(said(list(text), seconds=0.1, unspaced=True)) for line in cue.split("\n")
    ]
    assert "".join(lines) == text and 10 < max(map(len, lines)) <= 21
    assert not any(line.startswith("。") for line in lines)


def test_a_word_wider_than_a_line_stays_whole():
    assert [cue.lines for cue in cues(said(["a", "x" * 50]).timed_words)] == [["a", "x" * 50]]


def test_ctm_json_and_text():
    nbest = [Alternative(["<ä>", '"'], 0), Alternative([], 1.5)]
    times, segments = [(0.004, 0.336), (0.336, 1)], [Segment(0, 2, nbest)]
    transcript = Transcript("a\udcff", nbest[0].words, times, False, [0.25, 1], nbest, segments)
    assert format_transcript(transcript, "text") == 'a\udcff-1 <ä> "\na\udcff-2\n'
    assert (
        format_transcript(transcript, "ctm") == 'a\udcff 1 0.00 0.34 <ä> 0.250\na\udcff 1 0.34 0.66 " 1.000\n'
    )
    fields = json.loads(format_transcript(transcript, "json").encode())
    assert fields["id"] == transcript.id and fields["text"] == '<ä> "'
    assert fields["words"][0] == {"word": "<ä>", "start": 0.004, "end": 0.336, "confidence": 0.25}
    assert fields["nbest"] == fields["segments"][0]["nbest"] and fields["nbest"][1] == {
        "text": "",
        "cost": 1.5,
    }
    with pytest.raises(KorchError, match="Give one of text, ctm"):
        format_transcript(transcript, "doc")
    with pytest.raises(ValueError, match="times=True"):
        format_transcript(Transcript("a", []), "srt")
