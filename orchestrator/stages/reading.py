"""What a run says of the check."""

from orchestrator.base.console import say, warn
from orchestrator.base.files import write_text
from orchestrator.corpus.problems import Problems, abridged, in_order
from orchestrator.experiment.paths import Experiment

_SHOWN_OF_A_KIND = 3


def tell_warnings(problems: Problems, experiment: Experiment) -> None:
    listing = experiment.logs / "check.log"
    write_text(listing, "".join(f"{problem}\n" for problem in in_order(problems.warnings)))
    lines = list(abridged(problems.warnings, _SHOWN_OF_A_KIND))
    for line in lines:
        warn(line)
    if not set(lines).issuperset(map(str, problems.warnings)):
        say(f"{listing} has every warning")
