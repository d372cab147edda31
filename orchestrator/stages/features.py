"""The features stage: each set's archives, shard by shard, and then their index and statistics."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.base.heap import keep_freed_memory
from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import step_name
from orchestrator.options import Options
from orchestrator.stages import facts
from orchestrator.stages.data import DATA, count_shards
from orchestrator.stages.step import Context, Outline, Step


def feature_facts(name: str) -> list[str]:
    return [facts.audio(name), "feature_type", facts.FEATURE_CONFIG, *(["speeds"] if name == TRAIN else [])]


def input_facts(name: str) -> list[str]:
    """Of all that the network reads."""
    return [*feature_facts(name), facts.given(name)]


def last_step(options: Options, name: str) -> list[str]:
    """What a reader of the set's features waits for. That is nothing if they are another experiment's."""
    borrowed = options.egs_dir and name in (TRAIN, DEV)
    return [] if borrowed else [step_name("cmvn", name)]


def steps(experiment: Experiment, options: Options, outline: Outline) -> Iterator[Step]:
    for name, size in outline.sizes.items():
        if not last_step(options, name):
            continue
        step, folder = partial(Step, set=name, parts=count_shards(size)), experiment.features(name)
        depends, whole = [*feature_facts(name), facts.archives(name)], step_name("cmvn", name)
        parts = [step_name("features", name, shard) for shard in range(count_shards(size))]
        for shard, part in enumerate(parts):
            yield step(part, "features", extract, depends, [DATA], reads=[facts.audio(name)], part=shard)
        files = [folder / table for table in ("feats.scp", "cmvn.scp", "utt2num_frames")]
        yield step(
            whole, "features", gather, depends, parts, parts, outputs=files, places=[folder], light=True
        )


def extract(context: Context) -> list[Path]:
    from orchestrator.features.extract import write_shard

    keep_freed_memory()
    experiment, name, shard = context.experiment, context.step.set, context.step.part
    utterances, speeds = read_data_dir(experiment.data_shard(name, shard)), context.options.speeds_of(name)
    return write_shard(utterances, context.plan.feature_config, speeds, experiment.features(name), shard)


def gather(context: Context) -> list[Path]:
    from orchestrator.features import store

    return store.gather(context.experiment.features(context.step.set), context.step.parts)
