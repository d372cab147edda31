import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.errors import InputError
from orchestrator.features.compute import FeatureComputer
from orchestrator.features.config import DEFAULTS, kind_of_config, read_feature_config
from orchestrator.recipe import kept, resolve


def read(directory, text, kind="mfcc"):
    (directory / "f.conf").write_text(text)
    return read_feature_config(kind, directory / "f.conf")


def test_settings_are_canonical(tmp_path):
    plain = read(tmp_path, "--use-energy=false\n--num-mel-bins=40\n--high-freq=-400\n")
    assert json.dumps(plain.settings) == '{"high-freq": -400.0, "num-mel-bins": 40, "use-energy": false}'
    assert (plain["dither"], plain.dim, plain.frame_shift_seconds) == (1.0, 13, 0.01)
    respelt = (
        "\ufeff# hires\r\n--num_mel_bins=30\r\n --num-mel-bins = 40 # again\r\n\r\n--Use-Energy=F\r\n"
        "--high-freq=-4e2\r\n--dither=1\r\n--snip-edges\r\n--allow-downsample=true\r\n--vtln-warp=1.0"
    )
    assert read(tmp_path, respelt) == plain


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--num-mel-bin=40", "Did you mean --num-mel-bins"),
        ("--use-power=false", "an option of fbank, not mfcc"),
        ("num-ceps=20", "expected one `--name=value`"),
        ("--num-ceps=20 --dither=0", "expected one `--name=value`"),
        ("--num-ceps=2.5", "a whole number"),
        ("--dither=0,5", "a number"),
        ("--dither=nan", "a number"),
        ("--use-energy=no", "true or false"),
        ("--window-type=han", "Use one of blackman"),
        ("--num-mel-bins=2", "from 3 to"),
        ("--sample-frequency=16", "from 2000 to"),
        ("--num-ceps=40", r"exceeds --num-mel-bins \(23\)"),
        ("--high-freq=9000", "at most 8000"),
        ("--low-freq=8000", "from 8000 to 8000 Hz"),
        ("--num-mel-bins=200", "Lower --num-mel-bins"),
        ("--round-to-power-of-two=false\n--sample-frequency=22050", "551 samples"),
        ("--vtln-warp=0.9", "not supported"),
    ],
)
def test_faults_name_their_line(tmp_path, line, message):
    with pytest.raises(InputError, match=rf"f\.conf:2: .*{message}"):
        read(tmp_path, f"# comment\n{line}\n")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("mfcc.conf", "--use-energy=false # only non-default option", "mfcc"),
        ("MFCC8k.conf", "", "mfcc"),
        ("mfcc_nopitch.conf", "", "mfcc"),
        ("hires.conf", "--num-mel-bins=40\n--num_ceps=40", "mfcc"),
        ("mfcc.conf", "--use-power=false", "fbank"),
        ("fbank_40.conf", "--use-energy=false", "fbank"),
        ("8k.conf", "--sample-frequency=8000", "fbank"),
        ("mine.conf", "--use-energy=false", "Add feature_type=mfcc or feature_type=fbank"),
        ("plp.conf", "--sample-frequency=8000\n--num-ceps=13", "its name says PLP"),
        ("mine.conf", "--num-ceps=13\n--lpc-order=12", ":2: --lpc-order belongs in a PLP config"),
        ("online_pitch.conf", "--sample-frequency=8000", "its name says pitch"),
        ("mine.conf", "--min-f0=60", "a pitch config"),
        ("online_cmvn.conf", "# empty", "its name says CMVN"),
    ],
)
def test_a_config_tells_its_kind(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    if expected in DEFAULTS:
        assert kind_of_config(tmp_path / name) == expected
    else:
        with pytest.raises(InputError, match=expected):
            kind_of_config(tmp_path / name)


def test_the_kind_is_the_config_s_unless_chosen_or_kept(tmp_path, monkeypatch, capsys):
    (tmp_path / "mfcc.conf").write_text("--use-energy=false")
    given = {"train": "t.csv", "exp": tmp_path / "exp", "feature_config": tmp_path / "mfcc.conf"}

    def dim(**more):
        return resolve.feature_config_for(resolve.resolve_options(given | more), []).dim

    assert (dim(), dim(feature_type="fbank")) == (13, 23) and not capsys.readouterr().err
    parts = {"objective": "ctc", "model": "tdnn"}
    facts = parts | {kept.DEFAULTS: {"options": parts | {"feature_type": "fbank"}}}
    monkeypatch.setattr(resolve, "read_facts", lambda _: facts)
    assert dim() == 23 and "keeps feature_type=fbank" in capsys.readouterr().err


VALUES = {
    bool: st.sampled_from(["true", "false"]),
    int: st.integers(-1, 130),
    float: st.sampled_from([-400, 0, 0.5, 1, 2.5, 7, 33.3, 300, 1000, 2000, 7999.9, 11025, 44100]),
    str: st.sampled_from(["blackman", "hamming", "hanning", "rectangular", "sine"]),
}


@settings(max_examples=300)
@given(kind=st.sampled_from(list(DEFAULTS)), length=st.sampled_from([0, 1, 90, 3000]), data=st.data())
def test_no_accepted_config_aborts_the_library(tmp_path_factory, kind, length, data):
    names = data.draw(st.lists(st.sampled_from(list(DEFAULTS[kind])), max_size=4))
    text = "".join(f"--{name}={data.draw(VALUES[type(DEFAULTS[kind][name])])}\n" for name in names)
    try:
        config = read(tmp_path_factory.getbasetemp(), text, kind)
    except InputError:
        return
    features = FeatureComputer(config).compute(np.arange(length, dtype=np.float32), "u")
    assert features.shape[1] == config.dim
    assert np.isfinite(features).all()
