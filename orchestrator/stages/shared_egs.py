"""`egs_dir=`: features and egs that another experiment has made."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from orchestrator.errors import KorchError
from orchestrator.experiment.digests import Digests, digest_lines
from orchestrator.experiment.paths import DEV, TRAIN, Experiment, lender_of
from orchestrator.experiment.stamps import Facts, Stamps, read_facts, step_name
from orchestrator.options import Options
from orchestrator.stages.egs import EGS, example_facts
from orchestrator.stages.facts import SETS, describe_change, differences

_NOT_TRAINED_ON = re.compile(rf"/{DEV}\.[^/]*$|\.left_out\.tsv$")


def locate(options: Options) -> Experiment:
    lender = options.egs_dir and lender_of(options.egs_dir)
    if lender and lender.resolve() == options.exp.resolve():
        raise KorchError(f"egs_dir={options.egs_dir} is this experiment's own. Leave egs_dir out.")
    return Experiment(options.exp, lender)


def digest_products(experiment: Experiment) -> dict[str, str]:
    """What its stamps say of each set's finished features, by its name, and of the train set's `EGS`."""
    stamps, found = Stamps(experiment), {}
    for name in (read_facts(experiment) or {}).get(SETS, ()):
        if stamps.read(step_name("cmvn", name)):
            found[name] = digest_lines(sorted(_digests(stamps, _feature_steps(stamps, name))))
    if stamps.read(EGS):
        own = (each for each in _digests(stamps, [EGS]) if not _NOT_TRAINED_ON.search(each[0]))
        found[EGS] = digest_lines(sorted(own))
    return found


def borrowed_products(experiment: Experiment) -> dict[str, str]:
    theirs = digest_products(Experiment(experiment.lender)) if experiment.lender else {}
    return {name: digest for name, digest in theirs.items() if name in (TRAIN, DEV, EGS)}


def borrowed_files(experiment: Experiment) -> list[Path]:
    """Without the archives: the indexes have a checksum of each matrix."""
    if not experiment.lender:
        return []
    stamps = Stamps(Experiment(experiment.lender))
    steps = [EGS, *(step_name(kind, name) for kind in ("cmvn", "given") for name in (TRAIN, DEV))]
    return [experiment.trained_guesses, *(path for step in steps for path in stamps.products(step))]


def _feature_steps(stamps: Stamps, name: str) -> list[str]:
    shards = (each for each in stamps.names() if each.startswith(f"{step_name('features', name)}."))
    return [*shards, step_name("cmvn", name), step_name("given", name)]


def _digests(stamps: Stamps, steps: Iterable[str]) -> Iterator[tuple[str, str]]:
    for stamp in filter(None, map(stamps.read, steps)):
        yield from ((name, written["digest"]) for name, written in stamp.products.items())


def check_fit(lender: Path, facts: Facts, digests: Digests) -> None:
    stamps = Stamps(Experiment(lender))
    theirs = read_facts(Experiment(lender))
    needed = {EGS, f"cmvn.{TRAIN}", f"cmvn.{DEV}"}
    needed |= {*_feature_steps(stamps, TRAIN), *_feature_steps(stamps, DEV)} & {*stamps.names()}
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
