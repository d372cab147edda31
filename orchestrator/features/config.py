"""Feature options, from files such as Kaldi's `conf/mfcc.conf`. And the front ends that have them."""

import difflib
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError
from orchestrator.options import Part
from orchestrator.registry import FRONT_ENDS

if TYPE_CHECKING:
    from orchestrator.features.compute import Floats

Kind = str
"""A name in `FRONT_ENDS`."""
Conflict = tuple[list[str], str]
"""Options that do not fit together, likeliest culprit first, and what is wrong."""
Setting = bool | int | float | str

_FRAMING: dict[str, Setting] = {
    "channel": -1,
    "frame-length": 25.0,
    "frame-shift": 10.0,
    "sample-frequency": 16000.0,
    "snip-edges": True,
}
_COMMON_DEFAULTS: dict[str, Setting] = {
    **_FRAMING,
    "blackman-coeff": 0.42,
    "dither": 1.0,
    "energy-floor": 0.0,
    "high-freq": 0.0,
    "htk-compat": False,
    "low-freq": 20.0,
    "num-mel-bins": 23,
    "preemphasis-coefficient": 0.97,
    "raw-energy": True,
    "remove-dc-offset": True,
    "round-to-power-of-two": True,
    "window-type": "povey",
}
DEFAULTS: dict[Kind, dict[str, Setting]] = {
    "fbank": {**_COMMON_DEFAULTS, "use-energy": False, "use-log-fbank": True, "use-power": True},
    "mfcc": {**_COMMON_DEFAULTS, "use-energy": True, "cepstral-lifter": 22.0, "num-ceps": 13},
}
# Kaldi's options that change no feature here: audio is always resampled, and never warped.
_WITHOUT_EFFECT: dict[str, Setting] = {
    "allow-downsample": False,
    "allow-upsample": False,
    "debug-mel": False,
    "max-feature-vectors": -1,
    "print-args": True,
    "verbose": 0,
    "vtln-high": -500.0,
    "vtln-low": 100.0,
}
# Kaldi's options that are accepted at their default only.
_UNSUPPORTED: dict[str, Setting] = {
    "min-duration": 0.0,
    "output-format": "kaldi",
    "subtract-mean": False,
    "utt2spk": "",
    "vtln-map": "",
    "vtln-warp": 1.0,
    "write-utt2dur": "",
}
# Kaldi's other configs, by a word in their usual names, with options that only they have.
_FOREIGN = {
    "PLP": "lpc-order compress-factor cepstral-scale",
    "pitch": "min-f0 max-f0 soft-min-f0 penalty-factor lowpass-cutoff resample-frequency delta-pitch "
    "nccf-ballast nccf-ballast-online frames-per-chunk simulate-first-pass-online pitch-scale pov-scale "
    "delta-pitch-scale delay add-pov-feature add-normalized-log-pitch add-delta-pitch add-raw-log-pitch "
    "normalization-left-context normalization-right-context",
    "spectrogram": "return-raw-fft",
    "VAD": "vad-energy-threshold vad-energy-mean-scale vad-frames-context vad-proportion-threshold",
    "CMVN": "norm-means norm-vars cmn-window",
}
_NOT_COMPUTED = "and korch computes only MFCCs and mel energies. Give a config for those, or a feats.scp."
_RANGES = {
    "blackman-coeff": (0, 1),
    "cepstral-lifter": (0, 1000),
    "channel": (-1, 1023),
    "dither": (0, 32768),
    "energy-floor": (0, 1e30),
    "frame-length": (1, 1000),
    "frame-shift": (1, 1000),
    "low-freq": (0, 192_000),
    "num-ceps": (1, 1024),
    "num-mel-bins": (3, 1024),
    "preemphasis-coefficient": (0, 1),
    "sample-frequency": (2000, 384_000),
}
_WINDOWS = ("blackman", "hamming", "hanning", "povey", "rectangular", "sine")
_BOOLEANS = {"": True, "true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_OPTION = re.compile(r"--([^\s=]+)(?:\s*=\s*(\S*))?")


@dataclass(frozen=True)
class FeatureConfig:
    kind: Kind
    settings: dict[str, Setting] = field(default_factory=dict)
    """Only what differs from Kaldi's defaults, so two files that mean the same compare equal."""

    def __getitem__(self, name: str) -> Setting:
        return self.settings.get(name, FRONT_ENDS[self.kind].settings[name])

    def computer(self) -> "Computer":
        return FRONT_ENDS[self.kind].computer(self)

    @property
    def logarithmic(self) -> bool:
        return FRONT_ENDS[self.kind].is_logarithmic(self)

    @property
    def dim(self) -> int:
        return FRONT_ENDS[self.kind].dim(self)

    @property
    def sample_rate(self) -> float:
        return float(self["sample-frequency"])

    @property
    def frame_shift_seconds(self) -> float:
        return float(self["frame-shift"]) / 1000


class Computer(Protocol):
    def compute(self, samples: "Floats", dither_seed: str, /) -> "Floats":
        """[frames, dim] from samples at the configured rate, on the 16-bit scale."""


class FrontEnd(Part):
    """Its `defaults` hold wherever it is chosen, and those that it `suggests` only for a new run on audio."""

    settings: Mapping[str, Setting] = _FRAMING
    """The options of its config, at their defaults. These say how many frames some audio has."""
    suggests: Mapping[str, object] = {}
    is_mel = False
    """Whether its features are the energies of mel bins, which training may warp."""
    has_conf = False
    """Whether `conf/` has a config of its name."""

    def dim(self, config: FeatureConfig) -> int:
        raise NotImplementedError

    def computer(self, config: FeatureConfig) -> Computer:
        raise NotImplementedError

    def is_logarithmic(self, config: FeatureConfig) -> bool:
        """Such features are stored in a byte each, and others as they are."""
        return False

    def conflict(self, config: FeatureConfig) -> Conflict | None:
        return None


class _Mel(FrontEnd):
    has_conf = True

    def computer(self, config: FeatureConfig) -> Computer:
        from orchestrator.features.compute import FeatureComputer

        return FeatureComputer(config)

    def conflict(self, config: FeatureConfig) -> Conflict | None:
        return _find_conflict(config)


class Fbank(_Mel):
    settings, suggests, is_mel = DEFAULTS["fbank"], {"conv_channels": 32}, True

    def dim(self, config: FeatureConfig) -> int:
        return int(config["num-mel-bins"]) + bool(config["use-energy"])

    def is_logarithmic(self, config: FeatureConfig) -> bool:
        return bool(config["use-log-fbank"])


class Mfcc(_Mel):
    settings = DEFAULTS["mfcc"]

    def dim(self, config: FeatureConfig) -> int:
        return int(config["num-ceps"])

    def is_logarithmic(self, config: FeatureConfig) -> bool:
        return True


def kind_of_config(path: Path) -> Kind:
    """Kaldi knows the kind from the program that reads the file. Here its options tell, or else its name."""
    options = {name: value for _, name, value in _read_options(path)}
    words = re.findall("[a-z]+", path.stem.lower())
    named = [kind for kind in DEFAULTS if kind in path.stem.lower()]
    if not named and (other := next((each for each in _FOREIGN if each.lower() in words), None)):
        problem = f"its name says {other}, {_NOT_COMPUTED} If the name misleads, add feature_type=."
        raise InputError(path, None, problem)
    for name in options:
        if len(owners := [kind for kind, known in DEFAULTS.items() if name in known]) == 1:
            return owners[0]
    if len(named) == 1:
        return named[0]
    # It changes nothing of mel energies, and is all that Kaldi's usual MFCC config says.
    if named or _BOOLEANS.get(options.get("use-energy", "").lower()) is False:
        problem = "it may be for MFCCs or for mel energies. Add feature_type=mfcc or feature_type=fbank."
        raise InputError(path, None, problem)
    return "fbank"


def read_feature_config(
    kind: Kind, path: Path | None, rate: Callable[[], float] | None = None
) -> FeatureConfig:
    """If the file states no sample rate, that of `rate` is taken where the other options allow it."""
    front_end, source = FRONT_ENDS[kind], path or kind
    values: dict[str, Setting] = {}
    line_numbers: dict[str, int] = {}
    for number, name, text in _read_options(path) if path else ():
        try:
            values[name], line_numbers[name] = _parse_option(kind, name, text), number
        except ValueError as error:
            raise InputError(source, number, str(error)) from None
    if rate and "sample-frequency" not in values:
        suited = values | {"sample-frequency": rate()}
        values = values if front_end.conflict(FeatureConfig(kind, suited)) else suited
    defaults = front_end.settings
    config = FeatureConfig(
        kind, {name: value for name, value in sorted(values.items()) if defaults.get(name, value) != value}
    )
    if conflict := front_end.conflict(config):
        names, problem = conflict
        raise InputError(
            source, next((line_numbers[name] for name in names if name in values), None), problem
        )
    return config


def _read_options(path: Path) -> Iterator[tuple[int, str, str]]:
    """Line, name and value. As in Kaldi, `#` starts a comment, and `_` stands for `-`."""
    for number, line in read_lines(path):
        if not (option := line.partition("#")[0].strip()):
            continue
        if not (match := _OPTION.fullmatch(option)):
            raise InputError(path, number, f"expected one `--name=value` on the line, not `{option}`.")
        name = match[1].lower().replace("_", "-")
        if other := next((each for each, own in _FOREIGN.items() if name in own.split()), None):
            raise InputError(path, number, f"--{name} belongs in a {other} config, {_NOT_COMPUTED}")
        yield number, name, match[2] or ""


def _parse_option(kind: Kind, name: str, text: str) -> Setting:
    known = {**FRONT_ENDS[kind].settings, **_WITHOUT_EFFECT, **_UNSUPPORTED}
    if name not in known:
        for other, defaults in DEFAULTS.items():
            if name in defaults:
                raise ValueError(f"--{name} is an option of {other}, not {kind}. Remove it, or use {other}.")
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise ValueError(f"unknown option --{name}. Did you mean --{nearest}?")
    value = _parse_value(name, text, known[name])
    if _UNSUPPORTED.get(name, value) != value:
        raise ValueError(f"--{name} is not supported. Remove it, or give features from Kaldi in a feats.scp.")
    if name == "window-type" and value not in _WINDOWS:
        raise ValueError(f"there is no window `{value}`. Use one of {', '.join(_WINDOWS)}.")
    return value


def _parse_value(name: str, text: str, default: Setting) -> Setting:
    if isinstance(default, str):
        return text
    if isinstance(default, bool):
        if text.lower() not in _BOOLEANS:
            raise ValueError(f"--{name} must be true or false, not `{text}`.")
        return _BOOLEANS[text.lower()]
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    whole = isinstance(default, int)
    if not math.isfinite(number) or (whole and not number.is_integer()):
        expected = "a whole number" if whole else "a number"
        raise ValueError(f"--{name} must be {expected}, such as {default:g}, not `{text}`.")
    low, high = _RANGES.get(name, (-math.inf, math.inf))
    if not low <= number <= high:
        raise ValueError(f"--{name} must be from {low:g} to {high:g}, not {text}.")
    return int(number) if whole else number


def _find_conflict(config: FeatureConfig) -> Conflict | None:
    """The C++ library would abort on it."""
    bins = int(config["num-mel-bins"])
    if config.kind == "mfcc" and config.dim > bins:
        problem = f"--num-ceps ({config.dim}) exceeds --num-mel-bins ({bins}). Lower it, or add bins."
        return ["num-ceps", "num-mel-bins"], problem

    nyquist = config.sample_rate / 2
    low, high = float(config["low-freq"]), float(config["high-freq"])
    if high <= 0:
        high += nyquist
    if not low < high <= nyquist:
        return ["high-freq", "low-freq", "sample-frequency"], (
            f"the mel bins would run from {low:g} to {high:g} Hz. Keep --low-freq below --high-freq, "
            f"and that at most {nyquist:g}, half of --sample-frequency."
        )

    fft_size = int(config.sample_rate * float(config["frame-length"]) / 1000)
    if config["round-to-power-of-two"]:
        fft_size = 1 << (fft_size - 1).bit_length()
    elif fft_size % 2:
        return ["round-to-power-of-two"], (
            f"a frame has {fft_size} samples, and the FFT needs an even number. "
            "Change --frame-length, or remove --round-to-power-of-two=false."
        )
    if _has_empty_bin(bins, low, high, config.sample_rate / fft_size):
        return ["num-mel-bins", "frame-length", "high-freq", "low-freq", "sample-frequency"], (
            f"{bins} mel bins from {low:g} to {high:g} Hz leave a bin with no frequency of the FFT in it. "
            "Lower --num-mel-bins, or raise --frame-length."
        )
    return None


def _has_empty_bin(bins: int, low: float, high: float, fft_spacing: float) -> bool:
    mel_low, mel_high = math.log1p(low / 700), math.log1p(high / 700)
    edges = [700 * math.expm1(mel_low + (mel_high - mel_low) * i / (bins + 1)) for i in range(bins + 2)]
    # In Hz. The library works in single precision, where a frequency this near an edge may fall outside.
    margin = 0.01
    return any(
        math.ceil((left + margin) / fft_spacing) * fft_spacing > right - margin
        for left, right in zip(edges, edges[2:], strict=False)
    )
