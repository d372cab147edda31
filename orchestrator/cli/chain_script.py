"""The command line of Kaldi's steps/nnet3/chain/train.py, as korch's options.

Each of the script's options works, or gets a note, or is refused by name.
"""

import argparse
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.cli.flags import Machine, dashed, parse_flags
from orchestrator.errors import KorchError
from orchestrator.objectives.nnet3.kaldi_stages import EGS_STAGE, default_stage
from orchestrator.recipe.template import template_root

_OPTIMIZATION = "trainer.optimization."
# korch's option has the last part of the name.
_PASSED_ON = [
    *(
        f"chain.{name}"
        for name in ("l2-regularize", "xent-regularize", "leaky-hmm-coefficient", "apply-deriv-weights")
    ),
    *(
        f"trainer.{name}"
        for name in ("num-epochs", "num-chunk-per-minibatch", "shuffle-buffer-size", "max-param-change")
    ),
    *(f"{_OPTIMIZATION}{end}-effective-lrate" for end in ("initial", "final")),
    *(f"{_OPTIMIZATION}num-jobs-{name}" for name in ("initial", "final", "step")),
    *(_OPTIMIZATION + name for name in ("proportional-shrink", "momentum", "do-final-combination")),
    *(
        part + name
        for part in ("trainer.", _OPTIMIZATION)
        for name in ("max-models-combine", "max-objective-evaluations")
    ),
    "trainer.dropout-schedule",
    "cleanup.preserve-model-interval",
    "use-gpu",
    "exit-stage",
]
# With train.py's defaults, which also give the types.
_FOR_EGS = {
    "feat.cmvn-opts": "",
    "egs.chunk-width": "20",
    "egs.chunk-left-context": 0,
    "egs.chunk-right-context": 0,
    "egs.chunk-left-context-initial": -1,
    "egs.chunk-right-context-final": -1,
    "egs.opts": "",
    "egs.stage": 0,
    "egs.cmd": "",
    "chain.left-tolerance": 5,
    "chain.right-tolerance": 5,
    "chain.alignment-subsampling-factor": 3,
    "trainer.frames-per-iter": 800_000,
}
_OTHERS = {
    **dict.fromkeys(["dir", "feat-dir", "tree-dir", "lat-dir", "egs.dir", "feat.online-ivector-dir"], ""),
    **dict.fromkeys(["chain.lm-opts", "chain-opts", "trainer.input-model"], ""),
    **dict.fromkeys(["cleanup", "cleanup.remove-egs"], "true"),
    "cmd": "run.pl",
    "stage": "",
    "chain.frame-subsampling-factor": 3,
    "trainer.srand": 0,
    "trainer.lda.rand-prune": 4.0,
    "trainer.lda.max-lda-jobs": 10,
    f"{_OPTIMIZATION}backstitch-training-scale": 0.0,
}
_WITHOUT_MEANING = {
    **dict.fromkeys(["reporting.email", "reporting.interval"], "korch sends no mail; see korch status"),
    **dict.fromkeys(
        [f"{_OPTIMIZATION}shrink-value", f"{_OPTIMIZATION}shrink-saturation-threshold"],
        "it is for sigmoid and tanh units, which korch does not run",
    ),
    **dict.fromkeys(
        [
            "trainer.samples-per-iter",
            "trainer.presoftmax-prior-scale-power",
            "trainer.compute-per-dim-accuracy",
            f"{_OPTIMIZATION}combine-sum-to-one-penalty",
            "egs.nj",
        ],
        "it has none on train.py's result either",
    ),
    f"{_OPTIMIZATION}backstitch-training-interval": "there is no backstitch",
}
_TRUNCATIONS = ["trainer.deriv-truncate-margin", "chain.left-deriv-truncate"]
# The options of nnet3-chain-train that only tune Kaldi's own speed, memory and logging.
_IDLE_FLAG = re.compile(
    r"--(optimization\.(?!m..-deriv-time)|computation\.|compiler\.|cuda-|verbose|print-interval)"
)


@dataclass(frozen=True)
class ScriptCall:
    given: argparse.Namespace
    """For Kaldi's stages."""
    machine: Machine
    values: dict[str, Any]
    """For `--config`."""
    notes: list[str]
    removes_egs: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise KorchError(f"{message}. See korch chain --help.")


def _short(name: str) -> str:
    is_ambiguous = name in ("egs.dir", "egs.opts", "egs.stage", "egs.cmd")
    return (name if is_ambiguous else name.rpartition(".")[2]).replace(".", "_").replace("-", "_")


def read_script_call(arguments: Sequence[str]) -> ScriptCall:
    parser, defaults = _Parser(add_help=False), _FOR_EGS | _OTHERS
    for name in (*_PASSED_ON, *defaults, *_WITHOUT_MEANING, *_TRUNCATIONS):
        parser.add_argument(f"--{name}", dest=_short(name), type=type(defaults.get(name, "")))
    parser.add_argument("--trainer.add-option", dest="add_option", action="append", default=[])
    parsed, rest = parser.parse_known_args(arguments)
    # In Kaldi an empty value leaves an option unset.
    typed = {name: value for name, value in vars(parsed).items() if value not in (None, "")}
    given = argparse.Namespace(**{_short(name): value for name, value in defaults.items()} | typed)
    flags, strays = parse_flags(rest)
    for word in [*strays, *(dashed(name) for name in flags if "." in name)]:
        raise KorchError(
            f"{word} is not an option of train.py. Check its spelling, and the quotes before it."
        )
    machine = Machine.take_from(flags)
    machine.check_cmd(given.cmd)
    _refuse_unsupported(given, typed)

    own = {"objective": "nnet3", "exp": given.dir, "seed": given.srand}
    own["frame_subsampling_factor"] = given.frame_subsampling_factor
    # No features are computed, so the recipe's own conf/ must not be read as korch's.
    own["feature_config"] = template_root() / "conf/fbank.conf"
    for name in flags.keys() & {*own, "cegs_dir", "remove_egs"}:
        raise KorchError(
            f"{dashed(name)} is set by korch chain itself, from train.py's options. Leave it out."
        )
    values = {_short(name): typed[_short(name)] for name in _PASSED_ON if _short(name) in typed} | flags | own
    values |= {"cegs_dir": given.egs_dir} if given.egs_dir else {}
    values |= {"preserve_model_interval": 1} if given.cleanup == "false" else {}
    if re.fullmatch(r"-[0-9]+", values.get("exit_stage", "")):
        # The script compares it with the iteration only.
        del values["exit_stage"]
    notes = [
        f"--{name} has no effect: {why}." for name, why in _WITHOUT_MEANING.items() if _short(name) in typed
    ]
    if not given.stage:
        given.stage = default_stage(Path(given.dir))
    elif re.fullmatch(r"-[0-9]+", given.stage):
        given.stage = int(given.stage)
    else:
        if given.stage in ("0", "train"):
            notes.append(
                f"--stage {given.stage} trains from the start. Without it, a stopped run carries on."
            )
        values["stage"] = given.stage
        given.stage = default_stage(Path(given.dir)) if given.stage == "train" else 0
    idle = [f"--{name}" for name in _FOR_EGS if _short(name) in typed]
    if idle and (given.egs_dir or given.stage > EGS_STAGE):
        notes.append(f"the egs are not made in this run, so these have no effect: {', '.join(idle)}.")
    for word in shlex.split(" ".join([*given.add_option, given.chain_opts])):
        if not _IDLE_FLAG.match(word):
            raise KorchError(
                f"{word} in --trainer.add-option or --chain-opts is not supported. Leave it out."
            )
        notes.append(f"{word} has no effect: it tunes Kaldi's own program.")
    if values.get("optimizer", "nnet3") != "nnet3":
        idle = [name for name in ("max_param_change", "momentum") if values.pop(name, None)]
        notes += [f"{name} has no effect: it belongs to Kaldi's update." for name in idle]
    return ScriptCall(given, machine, values, notes, given.cleanup == given.remove_egs == "true")


def _refuse_unsupported(given: argparse.Namespace, typed: dict[str, Any]) -> None:
    if not Path(given.dir).is_dir() or not given.dir:
        raise KorchError(
            f"--dir={given.dir} should be the directory that has configs/, or 0.mdl. Check the path."
        )
    for name in ("cleanup", "cleanup.remove-egs"):
        if (value := getattr(given, _short(name))) not in ("true", "false"):
            raise KorchError(f"--{name} {value} is not valid: it should be true or false.")
    if given.backstitch_training_scale:
        raise KorchError(f"--{_OPTIMIZATION}backstitch-training-scale is not supported. Leave it out.")
    # A margin cuts nothing off the frames that a network without recurrence reads.
    for name, sign in zip(_TRUNCATIONS, (1, -1), strict=True):
        if (value := typed.get(_short(name))) and not (
            value.lstrip("-").isdecimal() and sign * int(value) >= 0
        ):
            raise KorchError(
                f"--{name} {value} is not supported: it is for recurrent networks. Leave it out."
            )
    ids = [Path(given.online_ivector_dir, "final.ie.id"), Path(given.egs_dir, "info/final.ie.id")]
    both = given.online_ivector_dir and given.egs_dir and all(map(Path.is_file, ids))
    if both and ids[0].read_bytes().strip() != ids[1].read_bytes().strip():
        raise KorchError(
            f"{given.egs_dir} was made with another i-vector extractor than {given.online_ivector_dir}. "
            "Give the i-vectors of the egs, or leave --egs.dir out."
        )
