import gzip
import io
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.corpus.audio import Audio, AudioReader, estimate_seconds
from orchestrator.corpus.data_dir import read_data_dir, source_files, write_data_dir
from orchestrator.corpus.utterance import Utterance
from orchestrator.errors import InputError

RATE = 16000


def tone(rate=RATE, hertz=440, seconds=3):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def read(audio, segment=None, channel=None):
    return AudioReader(channel).read(Utterance("u1", "s", (), str(audio), segment))


def assert_close(samples, expected, tolerance):
    assert samples.dtype == np.float32
    assert samples.shape == expected.shape
    assert np.sqrt(np.mean((samples / 32768 - expected) ** 2)) < tolerance


@pytest.fixture
def wav(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(), RATE)
    return tmp_path / "a.wav"


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_16", RATE, 1, 1e-4),
        ("WAV", "PCM_U8", RATE, 1, 1e-2),
        ("WAV", "PCM_24", 44100, 2, 1e-3),
        ("WAV", "FLOAT", 8000, 1, 1e-3),
        ("FLAC", "PCM_16", RATE, 2, 1e-4),
        ("NIST", "PCM_16", RATE, 1, 1e-4),
        ("OGG", "OPUS", RATE, 1, 2e-2),
        ("MP3", "MPEG_LAYER_III", RATE, 1, 2e-2),
    ],
)
def test_formats_give_the_same_signal(tmp_path, kind, subtype, rate, channels, tolerance, piped):
    path = tmp_path / "a b"
    soundfile.write(path, np.stack([tone(rate)] * channels, 1), rate, subtype, format=kind)
    assert_close(read(f"cat '{path}' |" if piped else path).resampled(RATE), tone(), tolerance)


def test_channels_are_averaged_unless_one_is_chosen(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.stack([0 * tone(), tone()], 1), RATE)
    assert_close(read(path).samples, tone() / 2, 1e-4)
    assert_close(read(path, channel=1).samples, tone(), 1e-4)
    with pytest.raises(InputError, match="no channel 2"):
        read(path, channel=2)


def test_speed_changes_tempo_and_pitch():
    audio = Audio((32768 * tone()).astype(np.float32), RATE)
    assert_close(audio.resampled(RATE, 1.25), tone(hertz=550, seconds=2.4), 1e-3)


@pytest.mark.parametrize(("segment", "last"), [((0.5, 1), 16000), ((0.5, -1), 48000), ((0.5, 3.02), 48000)])
def test_segments(wav, segment, last):
    np.testing.assert_array_equal(read(wav, segment).samples, read(wav).samples[8000:last])


@pytest.mark.parametrize("segment", [(1, 3.6), (3, -1)])
def test_segment_outside_the_recording(wav, segment):
    with pytest.raises(InputError, match=r"utterance u1: .* outside the recording, which lasts 3\.00 s"):
        read(wav, segment)


@pytest.mark.parametrize("length", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_streamed_header_with_a_false_length(wav, length):
    content = bytearray(wav.read_bytes())
    content[4:8] = content[40:44] = struct.pack("<I", length)
    wav.write_bytes(content)
    assert estimate_seconds(Utterance("u", "s", (), str(wav))) == 3
    assert_close(read(wav).samples, tone(), 1e-4)
    assert_close(read(f"cat {wav} |").samples, tone(), 1e-4)


@pytest.mark.parametrize("kept", [0.001, 0.6, 0.95])
@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "OGG", "MP3", "AIFF", "AU", "RF64", "W64"])
def test_cut_audio(tmp_path, kind, kept):
    soundfile.write(
        path := tmp_path / "a", np.random.default_rng(0).uniform(-1, 1, 5 * RATE), RATE, format=kind
    )
    content = path.read_bytes()
    path.write_bytes(content[: int(kept * len(content))])
    with pytest.raises(InputError, match=r"utterance u1: .*(cut short|cannot decode)"):
        read(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "audio is empty"),
        (b"<html>", "cannot decode"),
        (None, "No such file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (gzip.compress(b"RIFF", mtime=0), "gunzip -c"),
    ],
)
def test_files_that_are_not_audio(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(InputError, match=rf"a\.wav: utterance u1: .*{message}"):
        read(tmp_path / "a.wav")


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encoded(form, codec, signal=None, rate=RATE, streamed=False):
    signal = np.atleast_2d(tone(rate) if signal is None else signal).astype(np.float32)
    stream, layout = Pipe() if streamed else io.BytesIO(), ["mono", "stereo"][len(signal) - 1]
    with av.open(stream, "w", format=form) as file:
        track = file.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(signal, format="fltp", layout=layout)
        frame.rate, frame.pts = rate, 0
        file.mux(track.encode(frame))
        file.mux(track.encode(None))
    return stream.getvalue()


def written(form, subtype=None, rate=RATE, channels=1):
    soundfile.write(stream := io.BytesIO(), np.stack([tone(rate)] * channels, 1), rate, subtype, format=form)
    return stream.getvalue()


def without_xing(signal):
    soundfile.write(
        stream := io.BytesIO(), signal, RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0.4
    )
    content = stream.getvalue()
    return content[content.index(content[:2], 200) :]


def read_in_every_way(path):
    audio = read(path)
    assert AudioReader().probe(str(path))[:2] == (
        pytest.approx(len(audio.samples) / audio.rate, abs=1e-3),
        audio.rate,
    )
    np.testing.assert_array_equal(read(f"cat {path} |").samples, audio.samples)
    blocks = [each.samples for each in AudioReader().blocks(path, 0.7)]
    np.testing.assert_array_equal(np.concatenate(blocks), audio.samples)
    return audio


ID3V1 = b"TAG".ljust(128, b"x")
WHOLE = {
    "streamed FLAC": (lambda: encoded("flac", "flac", streamed=True), 1),
    "m4a": (lambda: encoded("ipod", "aac"), 1),
    "WebM": (lambda: encoded("webm", "libopus"), 1),
    "MP3 with a long tag at its end": (lambda: written("MP3") + b"APETAGEX".ljust(300, b"x") + ID3V1, 1),
    "joined MP3": (lambda: written("MP3") * 3, 3),
    "joined MP3 with tags": (lambda: (encoded("mp3", "libmp3lame") + ID3V1) * 2, 2),
    "joined MP3 of two rates": (lambda: written("MP3") + written("MP3", rate=44100, channels=2), 2),
    "chained Vorbis": (lambda: written("OGG") * 2, 2),
    "chained Vorbis and Opus": (lambda: written("OGG", channels=2) + written("OGG", "OPUS"), 2),
    "joined FLAC": (lambda: written("FLAC") * 2, 2),
    "joined WAV": (lambda: written("WAV", "PCM_U8") + written("WAV", "PCM_24"), 2),
    "joined WebM": (lambda: encoded("webm", "libopus") * 2, 2),
}


@pytest.mark.parametrize("name", WHOLE)
def test_audio_is_decoded_whole_unless_it_is_cut(tmp_path, name):
    make, copies = WHOLE[name]
    (path := tmp_path / "a").write_bytes(content := make())
    samples, expected = read_in_every_way(path).resampled(RATE), np.tile(tone(), copies)
    # These may fill their last frames.
    is_padded = any(word in name for word in ("m4a", "Vorbis", "long tag"))
    assert len(samples) - len(expected) in range(1024 if is_padded else 1)
    size = 3 * RATE if is_padded else len(expected)
    assert_close(samples[:size], expected[:size], 3e-2)
    assert samples[-RATE:].std() / 32768 == pytest.approx(tone().std(), rel=0.1)
    path.write_bytes(content[: int(0.75 * len(content))])
    for use in (read, AudioReader().probe_file):
        with pytest.raises(InputError, match="cut short"):
            use(path)


@pytest.mark.parametrize("loud_first", [False, True])
def test_mp3_that_does_not_state_its_length(tmp_path, loud_first):
    """Its first frame's bit rate would give too much, or too little."""
    halves = [np.zeros(RATE), np.random.default_rng(0).uniform(-0.5, 0.5, RATE)]
    content = without_xing(np.concatenate(halves[:: -1 if loud_first else 1]))
    (path := tmp_path / "a.mp3").write_bytes(content)
    assert 2 * RATE <= (length := len(read_in_every_way(path).samples)) < 2 * RATE + 2000
    path.write_bytes(content + b"LYRICSBEGIN no LYRICSEND" + ID3V1 + content)
    assert len(read_in_every_way(path).samples) == 2 * length


def test_mp3_inside_wav_keeps_its_channels(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encoded("wav", "libmp3lame", [0 * tone(), tone()]))
    assert 3 * RATE <= len(read_in_every_way(path).samples) < 3 * RATE + 2000
    assert [read(path, channel=k).samples.std() > 5000 for k in (0, 1)] == [False, True]


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(0, 59), st.integers(1, 4)), max_size=4))
def test_segments_of_a_file_that_cannot_seek_come_in_any_order(tmp_path_factory, spans):
    if not (path := tmp_path_factory.getbasetemp() / "joined.mp3").exists():
        path.write_bytes(written("MP3") * 2)
    whole, reader = read(path).samples, AudioReader()
    for start, length in spans:
        part = reader.read(Utterance("u", "s", (), str(path), (start / 10, (start + length) / 10)))
        np.testing.assert_array_equal(part.samples, whole[1600 * start : 1600 * (start + length)])
    with pytest.raises(InputError, match=r"outside the recording, which lasts 6\.00 s"):
        reader.read(Utterance("u", "s", (), str(path), (5, 7)))


def test_wav_scp_may_point_into_an_archive(tmp_path):
    wav, flac = written("WAV"), written("FLAC", rate=8000)
    first = b"a " + wav
    (ark := tmp_path / "x.ark").write_bytes(first + b"b AUDIO\3" + len(flac).to_bytes(3, "little") + flac)
    (tmp_path / "text").write_text("a X\nb Y")
    (tmp_path / "wav.scp").write_text(f"a x.ark:2\nb x.ark:{len(first) + 2}")
    write_data_dir(tmp_path / "copy", read_data_dir(tmp_path))
    for each in (utterances := read_data_dir(tmp_path / "copy")):
        assert (estimate_seconds(each), source_files(each)) == (3, [ark])
        assert_close(AudioReader().read(each).resampled(RATE), tone(), 1e-3)
    with pytest.raises(InputError, match="no audio begins at byte 3"):
        read(f"{ark}:3")
    ark.write_bytes(ark.read_bytes()[:-1])
    with pytest.raises(InputError, match="cut short"):
        AudioReader().probe(utterances[1].audio)


def test_shortened_sphere_is_told_its_pipe(tmp_path):
    header = b"NIST_1A\n   1024\nsample_coding -s26 pcm,embedded-shorten-v2.00\nend_head\n"
    (tmp_path / "a.wv1").write_bytes(header.ljust(2000))
    with pytest.raises(InputError, match=r"SPHERE, compressed with shorten.*sph2pipe -f wav FILE \|"):
        read(tmp_path / "a.wv1")


def test_a_playlist_is_not_followed(wav, monkeypatch):
    monkeypatch.chdir(wav.parent)
    wav.with_name("list").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(InputError, match="cannot decode"):
        read("list")


def test_plain_files_do_not_load_ffmpeg(tmp_path):
    for form in (forms := ["WAV", "FLAC", "OGG", "MP3"]):
        (tmp_path / form).write_bytes(written(form))
    code = (
        "import sys; from orchestrator.corpus.audio import AudioReader\n"
        "for path in sys.argv[1:]: list(AudioReader().blocks(path, 1))\n"
        "assert 'av' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *(tmp_path / form for form in forms)], check=True)


def test_samples_that_are_not_numbers(tmp_path):
    soundfile.write(tmp_path / "a.wav", [0, np.nan], RATE, "FLOAT")
    with pytest.raises(InputError, match="NaN"):
        read(tmp_path / "a.wav")


def test_failure_early_in_a_pipe_gives_its_status_and_stderr(wav):
    with pytest.raises(InputError, match=r"status 3.*\n  no disk"):
        read(f"(cat {wav}; echo no disk >&2; exit 3) | cat |")


def test_a_pipe_runs_once_for_its_segments(wav, tmp_path):
    reader = AudioReader()
    for start in (0, 1):
        utterance = Utterance("u", "s", (), f"echo run >>{tmp_path}/runs; cat {wav} |", (start, start + 1))
        assert len(reader.read(utterance).samples) == RATE
    assert (tmp_path / "runs").read_text() == "run\n"


def test_estimates_run_nothing(wav):
    assert estimate_seconds(Utterance("u", "s", (), f"false {wav} |")) == 3
    assert estimate_seconds(Utterance("u", "s", (), str(wav), (1, -1))) == 2
    assert estimate_seconds(Utterance("u", "s", (), "/gone.wav", (1, 1.5))) == 0.5


def test_raw_audio_is_refused_unless_a_pipe_reads_it(tmp_path):
    for path in (tmp_path / "a.raw", tmp_path / "a.pcm"):
        path.write_bytes(bytes(32000))
        with pytest.raises(InputError, match="raw audio does not tell its rate"):
            read(path)
    path.write_bytes(written("WAV"))
    assert read(path).rate == RATE
    assert estimate_seconds(Utterance("u", "s", (), f"sox -r 8000 {tmp_path}/a.raw -t wav - |")) == 2


def test_a_films_sound_keeps_its_place_when_it_starts_after_the_picture(tmp_path):
    with av.open(path := tmp_path / "late.mkv", "w") as file:
        video = file.add_stream("mpeg4", rate=1, width=16, height=16)
        sound = file.add_stream("pcm_f32le", rate=RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(tone(seconds=1))[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = RATE, 5 * RATE // 2
        file.mux([*video.encode(av.VideoFrame(16, 16, "yuv420p")), *video.encode(), *sound.encode(frame)])
    samples = read(path).samples
    assert len(samples) == 3.5 * RATE and np.flatnonzero(samples)[0] == pytest.approx(2.5 * RATE, abs=2)
