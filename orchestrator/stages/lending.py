"""`egs_dir=`: features and egs that another experiment has made."""

from pathlib import Path

from orchestrator.errors import KorchError
from orchestrator.experiment.digests import Digests
from orchestrator.experiment.paths import DEV, TRAIN, Experiment, lender_of
from orchestrator.experiment.stamps import Stamps
from orchestrator.options import Options
from orchestrator.stages.egs import EGS, example_facts
from orchestrator.stages.facts import Facts, describe_change, differences


def locate(options: Options) -> Experiment:
    lender = options.egs_dir and lender_of(options.egs_dir)
    if lender and lender.resolve() == options.exp.resolve():
        raise KorchError(f"egs_dir={options.egs_dir} is this experiment's own. Leave egs_dir out.")
    return Experiment(options.exp, lender)


def check_fit(lender: Path, facts: Facts, digests: Digests) -> None:
    stamps = Stamps(Experiment(lender))
    theirs = stamps.read_facts()
    prefixes = tuple(f"{kind}.{name}." for kind in ("features", "cmvn", "given") for name in (TRAIN, DEV))
    needed = {EGS, f"cmvn.{TRAIN}", f"cmvn.{DEV}", *(n for n in stamps.names() if n.startswith(prefixes))}
    remedy = "Run its `egs` target first, or leave egs_dir out."
    if theirs is None or None in map(stamps.read, needed):
        raise KorchError(f"egs_dir: {lender} is not an experiment with finished egs of its own. {remedy}")
    if changed := differences([*example_facts(TRAIN), *example_facts(DEV)], theirs, facts):
        raise KorchError(
            f"egs_dir: the egs of {lender} do not fit this experiment. Since they were made:\n"
            + "".join(f"  {describe_change(fact, theirs, facts)}\n" for fact in changed)
            + "Use the same data and options, or leave egs_dir out."
        )
    for name in sorted(needed):
        if (stamp := stamps.read(name)) and (damage := stamps.find_damage(stamp, digests)):
            raise KorchError(f"egs_dir: {damage}. {remedy}")
