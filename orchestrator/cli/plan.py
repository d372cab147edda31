"""`korch plan`: the schedule, disk, memory and time of a run, with advice. It changes nothing."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from orchestrator.base.disk import format_size
from orchestrator.base.wording import counted, format_duration, span
from orchestrator.cli.flags import Machine, parse_options, parser_of_run_options
from orchestrator.errors import KorchError

if TYPE_CHECKING:
    from orchestrator.cli.forecast import Forecast
    from orchestrator.recipe.resolve import ResolvedOptions

_USAGE = """korch plan [--cores N] [--resources gpu=N] [--configfile FILE] [--config] [NAME=VALUE]...
       korch plan nnet2 [--OPTION VALUE]... DATA LANG ALI EXP"""
_DESCRIPTION = """Shows the schedule, disk, memory and time of a run, with advice, and changes nothing.
It takes the options of the `snakemake` or `korch nnet2` line that you mean to run.
--some-name VALUE stands for some_name=VALUE."""

_Command = Callable[[Mapping[str, object]], str]


def main(arguments: list[str]) -> int:
    parser = parser_of_run_options(_USAGE, _DESCRIPTION)
    parser.add_argument("--no-measure", action="store_true", help="leave out time, memory and checkpoints")
    given, words = parser.parse_known_args(arguments)
    from orchestrator.cli.forecast import Forecast
    from orchestrator.cli.kaldi_script import read_script_call

    command: _Command
    if words[:1] == ["nnet2"]:
        call = read_script_call([word for word in arguments if word != "--no-measure"][1:])
        options, machine, notes, command = call.options, call.machine, call.notes, call.command
    else:
        (options, machine, command), notes = _read_snakemake_line(words, given.configfile), []
    forecast = Forecast(options, machine.cores, machine.gpus)
    for label, text in _rows(forecast, measure=not given.no_measure):
        print(f"{label:<10} {text}", flush=True)
    for note in (*notes, *forecast.objections()):
        print(f"\nnote: {note}")
    for advice in forecast.advise(forecast.slots):
        print(f"\nadvice: {advice.text}" + (f"\n  {command(advice.changes)}" if advice.changes else ""))
    return 0


def _read_snakemake_line(words: list[str], file: str | None) -> tuple["ResolvedOptions", Machine, _Command]:
    from orchestrator.recipe.command_line import as_in_a_run
    from orchestrator.recipe.resolve import resolve_options

    flags, others = parse_options(words)
    if others:
        fix = "Write NAME=VALUE, in quotes if it has spaces, or begin with `korch plan nnet2`."
        raise KorchError(f"{others[0]!r} is not an option. {fix}")
    machine = Machine.take_from(flags)

    def command(changes: Mapping[str, object]) -> str:
        config = [f"{name}={value}" for name, value in {**flags, **changes}.items()]
        files = ["--configfile", file] if file else []
        return shlex.join(["snakemake", *machine.snakemake_arguments(), *files, "--config", *config])

    return resolve_options(*as_in_a_run(file, flags)), machine, command


def _rows(forecast: "Forecast", *, measure: bool) -> Iterator[tuple[str, str]]:
    from orchestrator.train.advice import idle_share, waves

    plan, amounts, slots = forecast.plan, forecast.amounts, forecast.slots
    utterances = counted(amounts.utterances // forecast.copies, "training utterance")
    speeds = f" at {forecast.copies} speeds" if forecast.copies > 1 else ""
    yield "data", f"{utterances}{speeds}, about {amounts.frames:,} frames"
    yield "model", f"{forecast.fit.options.model}, with objective={forecast.fit.options.objective}"
    if forecast.fit.fresh:
        yield "defaults", forecast.fit.describe()
    yield "schedule", plan.describe()
    yield from (("", note) for note in plan.notes)
    yield "slots", counted(slots.number, slots.kind)
    if rounds := waves(plan.schedule, slots.number):
        idle = idle_share(plan.schedule, slots.number)
        counts = f"{span(min(rounds), max(rounds))} in an iteration, {sum(rounds):,} in all"
        yield "waves", f"{counts}; {idle:.1%} of slot time is idle"
    cost = forecast.measure() if measure and plan.schedule else None
    sizes, free = forecast.disk(cost), format_size(forecast.free_bytes())
    parts = ", ".join(f"{name} {format_size(size)}" for name, size in sizes.items())
    yield "disk", f"{format_size(sum(sizes.values()))} ({parts}); {free} is free"
    if cost:
        on_gpu = f", and {format_size(cost.gpu_bytes)} on its GPU" if cost.gpu_bytes else ""
        yield "memory", f"{format_size(cost.host_bytes)} for each slot{on_gpu}"
        basis = f"measured on one {cost.device} in {cost.precision}"
        if slots != forecast.slots_here:
            basis += "; these are not the slots that were planned for"
        yield "time", f"about {format_duration(cost.seconds)} for the iterations, {basis}"
