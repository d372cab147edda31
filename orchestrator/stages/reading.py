"""How an experiment reads its corpus, and what a run says of the check."""

from orchestrator.base.console import say, warn
from orchestrator.base.files import write_text
from orchestrator.corpus.problems import Problems, abridged, in_order
from orchestrator.experiment.paths import Experiment
from orchestrator.experiment.stamps import Stamps
from orchestrator.stages.facts import READING

READING_VERSION = 2

_SHOWN_OF_A_KIND = 3


def reads_verbatim(experiment: Experiment) -> bool:
    """An experiment of the first release goes on reading as it began, so that its results stand.

    It has no Unicode normalisation, no sides of a call, no sample rate from the audio, and no limits.
    """
    facts = Stamps(experiment).read_facts()
    if facts is None and experiment.lender:
        facts = Stamps(Experiment(experiment.lender)).read_facts()
    return facts is not None and READING not in facts


def tell_warnings(problems: Problems, experiment: Experiment) -> None:
    listing = experiment.logs / "check.log"
    write_text(listing, "".join(f"{problem}\n" for problem in in_order(problems.warnings)))
    lines = list(abridged(problems.warnings, _SHOWN_OF_A_KIND))
    for line in lines:
        warn(line)
    if not set(lines).issuperset(map(str, problems.warnings)):
        say(f"{listing} has every warning")
