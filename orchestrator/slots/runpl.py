"""Reads a command line of Kaldi's utils/parallel/run.pl."""

import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.base.console import warn
from orchestrator.errors import KorchError

PICKS = ("all", "none", "failed", "incomplete")
_SYNOPSIS = "korch run [OPTION...] [JOB=1:N] LOG COMMAND..."


@dataclass
class JobArray:
    log: str = ""
    command: str = ""  # for bash
    variable: str | None = None  # such as JOB
    numbers: range = range(1, 2)
    gpus: int = 0  # for each job
    jobs_per_gpu: int = 1
    max_jobs_run: int | None = None
    pick: str = "all"

    def expand(self, text: str, number: int | str) -> str:
        return text.replace(self.variable, str(number)) if self.variable else text


def parse_arguments(arguments: Sequence[str]) -> JobArray:
    array = JobArray()
    words = deque(arguments)
    while words:
        if words[0].startswith("-"):
            _take_option(array, words)
        elif not array.variable and (
            found := re.fullmatch(r"(\w+)=([0-9]{1,18})(?::([0-9]{1,18}))?", words[0])
        ):
            first, last = int(found[2]), int(found[3] or found[2])
            if found[3] and not 0 < first <= last:
                raise KorchError(
                    f"{words[0]} is not a range of jobs. It must start at 1 or more, and not descend."
                )
            array.variable, array.numbers = found[1], range(first, last + 1)
            words.popleft()
        else:
            break
    if words and re.fullmatch(r"\w+=[^/]*:[^/]*", words[0]):
        raise KorchError(f"{words[0]} is not a range of jobs such as JOB=1:4. Is a shell variable unset?")
    if len(words) < 2 or not words[0]:
        raise KorchError(f"a log file and a command are needed: {_SYNOPSIS}")
    array.log = words.popleft()
    array.command = "".join(f"{quote(word)} " for word in words)
    if array.variable and len(array.numbers) > 1 and array.variable not in array.log:
        raise KorchError(
            f"all {len(array.numbers)} jobs would write to {array.log}. Put {array.variable} in its name."
        )
    return array


def quote(word: str) -> str:
    """Only what has white space is quoted, so that `\\|` and `'>'` reach bash as a pipe and a redirection."""
    # Perl's $ also matches before a final newline, and so does this one.
    if re.match(r"\S+$", word, re.ASCII):
        return word
    return f"'{word}'" if '"' in word else f'"{word}"'


def _take_option(array: JobArray, words: deque[str]) -> None:
    option = words.popleft()
    if option == "-V":
        return
    if option.startswith("--") and "=" in option:
        option, _, value = option.partition("=")
    else:
        value = _take_value(option, words)
    if option in ("--max-jobs-run", "-tc"):
        limit = _number(option, value, minimum=1)
        array.max_jobs_run = min(limit, array.max_jobs_run or limit)
    elif option == "--gpu":
        array.gpus = _number(option, value, minimum=0)
    elif option == "--jobs-per-gpu":
        array.jobs_per_gpu = _number(option, value, minimum=1)
    elif option == "-l":
        for resource in value.split(","):
            if resource.startswith("gpu="):
                array.gpus = _number("-l gpu", resource.removeprefix("gpu="), minimum=0)
    elif option == "--pick":
        if value not in PICKS:
            raise KorchError(f"--pick is one of {', '.join(PICKS)}, not {value!r}")
        array.pick = value
    elif option == "-pe":  # as in -pe smp 4
        _take_value(option, words)
    elif option in ("--gpus", "-gpu"):
        # Any other unknown option is a queue's. Ignoring this one would pile jobs onto one card.
        raise KorchError(f"there is no option {option}. For GPUs, write --gpu {value}.")


def _take_value(option: str, words: deque[str]) -> str:
    if not words:
        raise KorchError(f"{option} needs a value: {_SYNOPSIS}")
    if words[0].startswith("--"):
        warn(f"{words[0]} is taken as the value of {option}, though it looks like an option")
    return words.popleft()


def _number(option: str, value: str, minimum: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", value) or int(value) < minimum:
        raise KorchError(f"{option} needs a whole number of {minimum} or more, not {value!r}")
    return int(value)
