"""`korch check DATA [--json]`"""

import json
import sys
from collections import Counter
from dataclasses import asdict

from orchestrator.base.heap import without_cycles
from orchestrator.base.wording import counted
from orchestrator.cli.flags import parse_options, parser_of_run_options
from orchestrator.errors import KorchError

FORMAT_VERSION = 1

_DESCRIPTION = """Reads a corpus as training would, counts it, and reports its problems. It changes nothing.
The status is 1 if there is an error, which would stop a run.

  DATA           a Kaldi data directory, a list, a manifest or a part of LibriSpeech
  NAME=VALUE     options of a run, such as test=, dev=, alphabet=, lexicon=, lm= and text_case=

examples: korch check train.csv test=test.csv alphabet=alphabet.txt lm=lm.arpa
          korch check recipe=mini_librispeech corpus=DIR"""
_SHOWN_OF_A_KIND = 3


@without_cycles()
def main(arguments: list[str]) -> int:
    parser = parser_of_run_options("korch check DATA [NAME=VALUE...] [FLAG...]", _DESCRIPTION)
    parser.add_argument("--lists-only", action="store_true", help="open no audio")
    parser.add_argument("--all", action="store_true", help="print every problem, not only a few of each kind")
    parser.add_argument("--json", action="store_true", help="print for programs, with every problem")
    given, words = parser.parse_known_args(arguments)
    from orchestrator.corpus.problems import abridged, in_order
    from orchestrator.experiment.paths import TRAIN
    from orchestrator.recipe.command_line import as_in_a_run
    from orchestrator.recipe.resolve import needs_download, resolve_options
    from orchestrator.stages.preflight import Preflight

    named, others = parse_options(words)
    for word in others:
        if named.setdefault("train", word) != word:
            raise KorchError(
                f"{named['train']} is checked as training data. Write test={word} for the other."
            )
    values, files = as_in_a_run(given.configfile, named)
    if not values.get("train") and not values.get("recipe"):
        raise KorchError(f"there is nothing to check.\n\n{parser.format_help()}")
    options = resolve_options(values, files)
    if needs_download(options):
        raise KorchError(f"the corpus of recipe {options.recipe} has yet to be downloaded. Add corpus=DIR.")
    opens = not given.lists_only
    preflight = Preflight(options, opens_audio=opens)
    summaries = preflight.check(preflight.inputs.sets if opens else ())
    problems, config = preflight.problems, preflight.feature_config
    errors, warnings = in_order(problems.errors), in_order(problems.warnings)
    if given.json:
        report = {
            "format_version": FORMAT_VERSION,
            **asdict(summaries[TRAIN]),
            "sample_rate": config.sample_rate if opens else None,
            "sets": {name: asdict(summary) for name, summary in summaries.items()},
            "problems": [problem._asdict() for problem in (*errors, *warnings)],
        }
        print(json.dumps(report))
        return int(bool(errors))
    # Whatever the locale, a transcript's letters must not end the report.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    most = sys.maxsize if given.all else _SHOWN_OF_A_KIND
    for severity, found in (("error", errors), ("warning", warnings)):
        for line in abridged(found, most):
            print(f"{severity}: {line}")
    for name, each in summaries.items():
        alone = each.speakers == each.utterances > 1
        speakers = "each its own speaker" if alone else counted(each.speakers, "speaker")
        counts = [counted(each.utterances, "utterance"), speakers]
        counts += [f"{each.seconds:,.1f} seconds"] * opens + [counted(each.words, "word")]
        left_out = f"; {each.left_out:,} left out of training" if each.left_out else ""
        print(f"{name}: {', '.join(counts)}{left_out}")
    is_abridged = any(count > most for count in Counter(each[:2] for each in (*errors, *warnings)).values())
    print(f"errors: {len(errors):,}, warnings: {len(warnings):,}{'; --all lists them' * is_abridged}")
    return int(bool(errors))
