"""The command line of Kaldi's train_multisplice_accel2.sh, as korch's options.

Each of the script's options works, or gets a note, or is refused by name.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrator.cli.flags import Machine, as_flags, dashed, parse_flags
from orchestrator.cli.pasted import repair
from orchestrator.corpus.cmvn_opts import cmvn_of_model, parse_cmvn_opts, read_cmvn_opts
from orchestrator.corpus.lines import read_lines
from orchestrator.errors import InputError, KorchError
from orchestrator.objectives.nnet2 import Nnet2Options, PnormOptions
from orchestrator.options import default_of
from orchestrator.recipe.resolve import ResolvedOptions, resolve_options
from orchestrator.recipe.template import template_root

_WITHOUT_MEANING = {
    "io_opts": "no egs are copied, so there is little to read or write",
    "shuffle_buffer_size": "each job's examples are shuffled in full",
    "randprune": "the LDA uses every frame of the utterances that it reads",
    "get_egs_stage": "the egs are made in one step",
    "remove_egs": "the egs are small indexes, and are kept",
    "combine_num_threads": "the combination runs on one slot",
    "combine_parallel_opts": "the combination runs on one slot",
    **dict.fromkeys(["align_cmd", "align_use_gpu", "num_jobs_align"], "korch does not realign"),
    **dict.fromkeys(["min_average", "max_average"], "nnet-am-fix is not run"),
}
_PASSED_ON = {
    "egs_opts": ("frames_per_eg", "num_utts_subset"),
    "lda_opts": ("lda_dim", "within_class_factor"),
}
_ASSIGNMENT = re.compile(r"([A-Za-z_]+)=([^$`]*)")
_HELD_OUT_UTTERANCES = 300
_PRIOR_JOBS, _PRIOR_LABELS_PER_JOB = 10, 10_000
# What gives the sre10 recipe's command away: its script, its data, or its softmax.
_SRE10_SCRIPT, _SRE10_DATA, _SRE10_MIX_UP = "sid/nnet2/train_multisplice_accel2.sh", "train_hires_asr", 10_500


@dataclass
class ScriptCall:
    typed: dict[str, str]
    """The flags as they were given."""
    directories: list[str]
    machine: Machine
    values: dict[str, Any] = field(default_factory=dict)
    """For `--config`."""
    notes: list[str] = field(default_factory=list)

    @property
    def options(self) -> ResolvedOptions:
        return resolve_options(self.values)

    def command(self, changes: Mapping[str, object]) -> str:
        return shlex.join(["korch", "nnet2", *as_flags({**self.typed, **changes}), *self.directories])


def read_script_call(arguments: Sequence[str]) -> ScriptCall:
    words, mistakes = repair(arguments)
    typed, directories = parse_flags(words)
    if len(directories) != 4:
        raise KorchError(
            f"expected the four directories DATA LANG ALI EXP, and got {shlex.join(directories) or 'none'}. "
            "Give each option one value, in quotes if it has spaces."
        )
    flags = dict(typed)
    if config := flags.pop("config", ""):
        flags = _read_config(Path(config)) | flags
    # In Kaldi an empty value leaves an option unset.
    flags = {name: value for name, value in flags.items() if value}
    call = ScriptCall(typed, directories, Machine.take_from(flags))
    if mistakes:
        call.notes.append(f"the command was mended: {'; '.join(mistakes)}.")
    _Translator(call, flags).translate()
    return call


def _read_config(path: Path) -> dict[str, str]:
    flags = {}
    for number, line in read_lines(path):
        try:
            matches = list(map(_ASSIGNMENT.fullmatch, shlex.split(line, comments=True)))
        except ValueError:
            matches = [None]
        for match in matches:
            if match is None:
                raise InputError(
                    path, number, "korch does not run shell code. Write plain `name=value` lines."
                )
            flags[match[1]] = match[2]
    return flags


class _Translator:
    def __init__(self, call: ScriptCall, flags: dict[str, str]) -> None:
        self._call, self._flags, self._values, self._note = call, flags, call.values, call.notes.append
        self._data, _, self._ali, _ = map(Path, call.directories)

    def translate(self) -> None:
        own = dict(zip(("train", "lang", "ali", "exp"), self._call.directories, strict=True))
        # No features are computed, so the recipe's own conf/ must not be read as korch's.
        own |= {"objective": "ce", "feature_config": str(template_root() / "conf/fbank.conf")}
        for name in own.keys() & self._flags.keys():
            raise KorchError(f"{dashed(name)} is set by korch nnet2 itself. Leave it out.")
        self._values |= own
        script = self._flags.pop("script", None)
        if script not in (None, "steps", "sre10"):
            raise KorchError(f"--script {script} is not valid: it should be steps or sre10.")
        self._unpack_nested()
        self._read_hardware()
        self._read_features(script)
        self._read_amounts()
        self._read_stages()
        for name, reason in _WITHOUT_MEANING.items():
            if self._flags.pop(name, None):
                self._note(f"{dashed(name)} has no effect: {reason}.")
        fix_nnet = self._flags.pop("fix_nnet", None)
        self._values |= self._flags
        options = self._call.options
        if PnormOptions.of(options).pnorm_input_dim == PnormOptions.of(options).pnorm_output_dim:
            if fix_nnet == "true":
                raise KorchError("--fix-nnet true is not supported: korch has no nnet-am-fix. Leave it out.")
            self._note("equal p-norm dimensions give ReLU layers, on which korch does not run nnet-am-fix.")
        elif fix_nnet:
            self._note("--fix-nnet has no effect: nnet-am-fix changes nothing in a p-norm network.")
        if PnormOptions.of(options).mix_up and script != "sre10":
            self._note(f"--mix-up works as in {_SRE10_SCRIPT}. That of steps/nnet2 skips it.")
        if not (script or options.cmvn == "sliding" or Nnet2Options.of(options).online_ivector_dir) and (
            Path(_SRE10_SCRIPT).exists()
            or self._data.name == _SRE10_DATA
            or PnormOptions.of(options).mix_up == _SRE10_MIX_UP
        ):
            self._note(
                "this looks like the sre10 recipe's command, but it follows steps/nnet2's script, with "
                f"cmvn={options.cmvn}. That recipe trains on a sliding mean, and feeds the model one "
                "afterwards. --script sre10 does the same, and --script steps ends this note. "
                f"The line to type:\n  {self._call.command({'script': 'sre10'})}"
            )

    def _unpack_nested(self) -> None:
        for outer, known in _PASSED_ON.items():
            inner, others = parse_flags(self._flags.pop(outer, "").split())
            for word in [*(dashed(name) for name in inner if name not in known), *others]:
                supported = " and ".join(map(dashed, known))
                raise KorchError(
                    f"{word} in {dashed(outer)} is not supported, only {supported}. Leave it out."
                )
            self._flags = inner | self._flags

    def _read_hardware(self) -> None:
        self._call.machine.check_cmd(self._flags.pop("cmd", "run.pl"))
        if "cmd" in self._call.typed:
            self._note("--cmd has no effect: korch starts the jobs, and gives each a GPU or a core.")
        if (threads := self._count("num_threads", 1)) > 1:
            self._note(
                f"--num-threads {threads} does not mean {threads} GPUs: in Kaldi, any value but 1 moves "
                "training to the CPU. korch uses every GPU whatever it says. To train on CPU cores, add "
                "--use-gpu no."
            )
        reserved = self._flags.pop("parallel_opts", "")
        gpus = re.search(r"gpu[= ]+([0-9]+)", reserved)
        ours = "korch gives each job one GPU and uses them all; --gpus N limits that."
        if gpus and int(gpus[1]) > 1:
            self._note(
                f"--parallel-opts {reserved!r} does not spread training over {gpus[1]} GPUs: in Kaldi, "
                f"each job would reserve {gpus[1]} and use one. {ours}"
            )
        elif reserved:
            self._note(f"--parallel-opts has no effect: {ours}")

    def _read_features(self, script: str | None) -> None:
        if self._flags.pop("realign_times", None):
            raise KorchError(
                "--realign-times is not supported. Leave it out; or align with steps/nnet2/align.sh after "
                "this run, and train on with --init-model."
            )
        transforms = Path(self._flags.pop("transform_dir", self._ali))
        if (transforms / "raw_trans.1").exists():
            raise KorchError(
                f"--transform-dir is not supported, and Kaldi would apply {transforms}/raw_trans.*. Store "
                "the transformed features in a data directory, and give a --transform-dir without transforms."
            )
        if "transform_dir" in self._call.typed:
            self._note("--transform-dir has no effect: raw features use only raw_trans.*, and it has none.")
        kind = self._flags.pop("feat_type", None)
        if kind != "raw" and (kind or (self._ali / "final.mat").exists()):
            cause = "" if kind else f", which Kaldi would choose because of {self._ali / 'final.mat'},"
            raise KorchError(f"--feat-type {kind or 'lda'}{cause} is not supported. Give --feat-type raw.")
        start = self._flags.get("init_model")
        words = self._flags.pop("cmvn_opts", "").split()
        if script == "sre10":
            if words:
                raise KorchError(
                    "--script sre10 takes a sliding mean, and has no --cmvn-opts. Leave one out."
                )
            # A model to start from has its scale already.
            self._values |= {"cmvn": "sliding"} | ({} if start else {"presoftmax_prior_scale_power": 0})
        elif words:
            self._values |= parse_cmvn_opts(words, "--cmvn-opts")
        elif not (start and cmvn_of_model(Path(start))):
            self._values |= read_cmvn_opts(self._ali)

    def _read_amounts(self) -> None:
        jobs = self._count("num_jobs_compute_prior", _PRIOR_JOBS)
        self._values["prior_subset_size"] = jobs * self._count("prior_subset_size", _PRIOR_LABELS_PER_JOB)
        asked = self._count("num_utts_subset", 0)
        if asked and self._flags.keys() & {"dev", "dev_fraction"}:
            raise KorchError(
                "--num-utts-subset and --dev or --dev-fraction both choose the dev set. Give one."
            )
        if (self._data / "text").is_file() and "dev" not in self._flags:
            utterances = max(1, sum(1 for _ in read_lines(self._data / "text")))
            if asked >= utterances:
                raise KorchError(f"--num-utts-subset {asked} would hold out all of {self._data}. Give fewer.")
            usual = min(_HELD_OUT_UTTERANCES / utterances, default_of("dev_fraction", "ce"))
            self._values["dev_fraction"] = asked / utterances or usual

    def _read_stages(self) -> None:
        if re.fullmatch(r"-[0-9]+", self._flags.get("exit_stage", "")):
            # The script compares it with the iteration only.
            del self._flags["exit_stage"]
        if re.fullmatch(r"-[0-9]+", self._flags.get("stage", "")):
            self._note(
                f"--stage {self._flags['stage']} trains from the start. Without it, a stopped run carries on."
            )
        cleanup = self._flags.pop("cleanup", "true")
        if cleanup not in ("true", "false"):
            raise KorchError(f"--cleanup {cleanup} is not valid: it should be true or false.")
        if cleanup == "false":
            self._values["preserve_model_interval"] = 1

    def _count(self, name: str, default: int) -> int:
        text = self._flags.pop(name, None)
        if text is not None and not (text.isdecimal() and int(text)):
            raise KorchError(f"{dashed(name)} {text} is not valid: it should be a whole number, 1 or more.")
        return default if text is None else int(text)
