"""From a set's posteriors to its `hyp.txt` and `wer`. The dev set chooses the weights for all sets."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from orchestrator.console import say
from orchestrator.decode.hmm import HmmSearcher
from orchestrator.decode.posteriors import read_posteriors
from orchestrator.decode.scoring import format_wer, score
from orchestrator.decode.search import Searcher, Weights
from orchestrator.decode.sweep import choose_weights
from orchestrator.experiment import DEV, Experiment
from orchestrator.files import read_record, write_record, write_text
from orchestrator.kaldi.table import write_table
from orchestrator.options import Options

FORMAT_VERSION = 1

Transcripts = Mapping[str, Sequence[str]]


def search_shard(experiment: Experiment, options: Options, name: str, shard: int) -> list[Path]:
    """The dev set is searched at every setting of the sweep, and a test set at the best one."""
    settings = _sweep(options) if name == DEV else [_chosen_weights(experiment)]
    searcher = (HmmSearcher if options.graph else Searcher)(
        experiment.graph, options.beam, options.max_active
    )
    found = {
        utterance: [" ".join(words) for words in searcher.decode(matrix, settings)]
        for utterance, matrix in read_posteriors(experiment.posteriors(name, shard))
    }
    path = _shard_path(experiment, name, shard)
    write_record(path, FORMAT_VERSION, {"hypotheses": found})
    return [path]


def choose_on_dev(
    experiment: Experiment, options: Options, shards: int, references: Transcripts
) -> list[Path]:
    settings = _sweep(options)
    found = _read_shards(experiment, DEV, shards)
    counts = {setting: score(references, _column(found, k)) for k, setting in enumerate(settings)}
    best = choose_weights({setting: each.errors for setting, each in counts.items()})
    rows = [
        f"{setting.lm_weight:g}\t{setting.word_insertion_penalty:g}\t{each.errors}\t{each.wer:.2f}\n"
        for setting, each in counts.items()
    ]
    table = experiment.decoding(DEV) / "sweep.tsv"
    write_text(table, "lm_weight\tword_insertion_penalty\terrors\twer\n" + "".join(rows))
    write_record(_weights_path(experiment), FORMAT_VERSION, asdict(best))
    say(f"the dev set chose LM weight {best.lm_weight:g} and word penalty {best.word_insertion_penalty:g}")
    hypotheses = _write_hypotheses(experiment, DEV, _column(found, settings.index(best)))
    return [table, _weights_path(experiment), hypotheses]


def gather_hypotheses(experiment: Experiment, name: str, shards: int) -> list[Path]:
    return [_write_hypotheses(experiment, name, _column(_read_shards(experiment, name, shards), 0))]


def write_wer(
    experiment: Experiment, name: str, references: Transcripts, hypotheses: Transcripts
) -> list[Path]:
    write_text(experiment.wer(name), format_wer(score(references, hypotheses)))
    return [experiment.wer(name)]


def _sweep(options: Options) -> list[Weights]:
    return sorted(
        {Weights(lm, word) for lm in options.lm_weights for word in options.word_insertion_penalties}
    )


def _weights_path(experiment: Experiment) -> Path:
    return experiment.decoding(DEV) / "weights.json"


def _chosen_weights(experiment: Experiment) -> Weights:
    return Weights(**read_record(_weights_path(experiment), FORMAT_VERSION))


def _shard_path(experiment: Experiment, name: str, shard: int) -> Path:
    return experiment.posteriors(name, shard).with_name(f"hypotheses.{shard}.json")


def _read_shards(experiment: Experiment, name: str, shards: int) -> dict[str, list[str]]:
    found = {}
    for shard in range(shards):
        found.update(read_record(_shard_path(experiment, name, shard), FORMAT_VERSION)["hypotheses"])
    return found


def _column(found: Mapping[str, list[str]], setting: int) -> Transcripts:
    return {utterance: texts[setting].split() for utterance, texts in found.items()}


def _write_hypotheses(experiment: Experiment, name: str, hypotheses: Transcripts) -> Path:
    rows = ((utterance, " ".join(hypotheses[utterance])) for utterance in sorted(hypotheses))
    return write_table(experiment.hypotheses(name), rows)
