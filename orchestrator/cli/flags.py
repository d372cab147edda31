"""Options on the command line, in Kaldi's spelling or in Snakemake's, and flags that commands share."""

import argparse
import os
import re
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from orchestrator.errors import KorchError
from orchestrator.recipe.template import template_root


def parse_flags(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """`--some-name VALUE` and `--some-name=VALUE` by `some_name`, and the other words."""
    flags, others, words = {}, [], deque(arguments)
    while words:
        word = words.popleft()
        if not word.startswith("--"):
            others.append(word)
            continue
        name, equals, value = word[2:].partition("=")
        if not equals and not words:
            raise KorchError(f"{word} lacks its value. Write it as {word} VALUE.")
        flags[name.replace("-", "_")] = value if equals else words.popleft()
    return flags, others


def parser_of_run_options(usage: str, description: str) -> argparse.ArgumentParser:
    """What it does not know goes to `parse_options`."""
    parser = argparse.ArgumentParser(
        "korch", usage, description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--configfile", metavar="FILE", help="options in YAML or JSON")
    parser.add_argument(
        "--config", action="store_true", help="may stand before the options, as for snakemake"
    )
    return parser


def parse_options(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """As `parse_flags`, and also `some_name=VALUE`."""
    flags, words = parse_flags(arguments)
    pairs = [
        word
        for word in words
        if "=" in word and word.split("=")[0].isidentifier() and not Path(word).exists()
    ]
    return flags | dict(pair.split("=", 1) for pair in pairs), [word for word in words if word not in pairs]


def dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(values: Mapping[str, object]) -> list[str]:
    return [word for name, value in values.items() for word in (dashed(name), str(value))]


@dataclass(frozen=True)
class Machine:
    """What Snakemake's `--cores`, `--resources gpu=` and `--profile` say. None leaves it to the machine."""

    cores: int | None
    gpus: int | None
    profile: str | None

    @staticmethod
    def take_from(flags: dict[str, str]) -> "Machine":
        def number(name: str, least: int) -> int | None:
            text = flags.pop(name, "all")
            if text != "all" and not (text.isdecimal() and int(text) >= least):
                raise KorchError(f"--{name} {text} is not valid: it should be {least} or more, or all.")
            return None if text == "all" else int(text)

        if (resources := flags.pop("resources", None)) is not None:
            if not resources.startswith("gpu="):
                raise KorchError(f"--resources {resources} is not valid: it should be gpu=N.")
            flags["gpus"] = resources.removeprefix("gpu=")
        return Machine(number("cores", 1), number("gpus", 0), flags.pop("profile", None))

    def check_cmd(self, command: str) -> None:
        """Kaldi's `--cmd`, which may mean that this machine is not the one to train on."""
        if not re.match(r"\s*(\S*/)?(run\.pl|korch run)(\s|$)", command) and not self.profile:
            raise KorchError(
                f"--cmd {command!r} is not supported: korch reaches a queue through a Snakemake profile. "
                "Add --profile DIR, or give --cmd run.pl to train on this machine."
            )

    def become_snakemake(self, values: Mapping[str, object]) -> NoReturn:
        """Snakemake takes this process's place, so that signals reach it."""
        pairs = [f"{name}={value}" for name, value in values.items()]
        command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(template_root() / "Snakefile")]
        os.execv(sys.executable, [*command, *self.snakemake_arguments(), "--config", *pairs])

    def snakemake_arguments(self) -> list[str]:
        arguments = ["--profile", self.profile] if self.profile else []
        if self.cores or not self.profile:
            arguments += ["--cores", str(self.cores or "all")]
        return arguments + ([] if self.gpus is None else ["--resources", f"gpu={self.gpus}"])


def is_list(path: Path) -> bool:
    """By its name alone, which serves to explain a mistake."""
    return path.suffix.lower() in (".csv", ".tsv", ".json", ".jsonl")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the best dev WER")
    parser.add_argument("--graph", type=Path, metavar="DIR", help="for a chain model: where HCLG.fst is")
    for kind in ("mfcc", "fbank"):
        purpose = "for a model that was trained on a feats.scp: the Kaldi config that made it"
        parser.add_argument(f"--{kind}-config", type=Path, metavar="FILE", help=purpose)
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="import the Python module that the model names, if it names one",
    )


def model_flags(given: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(given, name) for name in ("best", "mfcc_config", "fbank_config", "trust_code", "graph")
    }
