"""From a set's posteriors to its `hyp.txt` and `wer`. The dev set chooses the weights for all sets."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from orchestrator.base.console import say
from orchestrator.base.files import read_record, write_record, write_text
from orchestrator.corpus.table import read_table
from orchestrator.decode.posteriors import Bundle, read_shard
from orchestrator.decode.search import Weights
from orchestrator.decode.searchers import Search
from orchestrator.decode.sweep import choose_weights, grid
from orchestrator.experiment.paths import DEV, Experiment
from orchestrator.kaldi.table import write_table
from orchestrator.options import Options
from orchestrator.scoring import scorecard
from orchestrator.scoring.alignment import Measure, Transcripts, score

FORMAT_VERSION = 1

_WORST_UTTERANCES = 20


def search_shard(experiment: Experiment, options: Options, name: str, shard: int, shards: int) -> list[Path]:
    """The dev set gets a hypothesis for every setting of the sweep, and a test set for the best one."""
    settings = grid(options) if name == DEV else [read_choice(experiment.choice)[1]]
    if len(settings) > 1 and shard == 0:
        say(f"trying {len(settings)} settings of lm_weights and word_insertion_penalties on the dev set")
    searcher = Search.of(options).open(experiment.graph)

    @cache
    def network() -> Callable[[int], Bundle]:
        # Imported late, since it needs torch, and most sets have all their posteriors stored.
        from orchestrator.decode.forward import bundles_on_cpu

        return bundles_on_cpu(experiment.final, experiment.features(name))

    scored = read_shard(experiment.posteriors(name), shard, shards, lambda bundle: network()(bundle))
    found = {
        utterance: [" ".join(words) for words in hypotheses]
        for utterance, hypotheses in searcher.decode_all(scored, settings)
    }
    path = _shard_path(experiment, name, shard, shards)
    write_record(path, FORMAT_VERSION, {"hypotheses": found})
    return [path]


def choose_on_dev(
    experiment: Experiment, options: Options, shards: int, references: Transcripts
) -> list[Path]:
    settings = grid(options)
    found = _read_shards(experiment, DEV, shards)
    counts = {setting: score(references, _column(found, k)) for k, setting in enumerate(settings)}
    best = choose_weights({setting: each.errors for setting, each in counts.items()})
    rows = [
        f"{setting.lm_weight:g}\t{setting.word_insertion_penalty:g}\t{each.errors}\t{each.wer:.2f}\n"
        for setting, each in counts.items()
    ]
    table = experiment.decoding(DEV) / "sweep.tsv"
    measure = counts[best].measure
    write_text(table, f"lm_weight\tword_insertion_penalty\terrors\t{measure.lower()}\n" + "".join(rows))
    write_choice(experiment, options, best, measure)
    if len(settings) > 1:
        say(
            f"the dev set chose LM weight {best.lm_weight:g} and word penalty {best.word_insertion_penalty:g}"
        )
    hypotheses = _write_hypotheses(experiment, DEV, _column(found, settings.index(best)))
    return [table, experiment.choice, hypotheses]


def write_choice(experiment: Experiment, options: Options, weights: Weights, measure: Measure) -> None:
    search = replace(Search.of(options), unspaced=measure == "CER")
    write_record(experiment.choice, FORMAT_VERSION, {**asdict(weights), "search": asdict(search)})


def read_choice(path: Path) -> tuple[Search, Weights]:
    fields = read_record(path, FORMAT_VERSION)
    return Search(**fields.pop("search")), Weights(**fields)


def gather_hypotheses(experiment: Experiment, name: str, shards: int) -> list[Path]:
    return [_write_hypotheses(experiment, name, _column(_read_shards(experiment, name, shards), 0))]


def write_scores(
    experiment: Experiment, name: str, references: Transcripts, overlap: Mapping[str, Any]
) -> list[Path]:
    """`overlap` has more fields for the record. Its warning follows the lines that `compute-wer` prints."""
    hypotheses = read_table(experiment.hypotheses(name), str.split)
    speakers = read_table(experiment.data(name) / "utt2spk", str)
    card = scorecard.Scorecard(references, hypotheses, speakers, _WORST_UTTERANCES)
    text, record = (experiment.decoding(name) / f"scores.{suffix}" for suffix in ("txt", "json"))
    kaldi = card.headline()
    head = kaldi + (f"Warning: {overlap['warning']}\n" if overlap else "")
    write_text(text, head + card.text().removeprefix(kaldi))
    write_record(record, scorecard.FORMAT_VERSION, {**card.fields(), **overlap})
    write_text(experiment.wer(name), head)
    return [experiment.wer(name), text, record]


def _shard_path(experiment: Experiment, name: str, shard: int, shards: int) -> Path:
    return experiment.posteriors(name) / f"hypotheses.{shard + 1}_of_{shards}.json"


def _read_shards(experiment: Experiment, name: str, shards: int) -> dict[str, list[str]]:
    found = {}
    for shard in range(shards):
        found.update(read_record(_shard_path(experiment, name, shard, shards), FORMAT_VERSION)["hypotheses"])
    return found


def _column(found: Mapping[str, list[str]], setting: int) -> Transcripts:
    return {utterance: texts[setting].split() for utterance, texts in found.items()}


def _write_hypotheses(experiment: Experiment, name: str, hypotheses: Transcripts) -> Path:
    rows = ((utterance, " ".join(hypotheses[utterance])) for utterance in sorted(hypotheses))
    return write_table(experiment.hypotheses(name), rows)
