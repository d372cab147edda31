"""The steps that nnet2 training adds, or does its own way, and the files of Kaldi's that they read."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orchestrator.corpus.data_dir import read_data_dir
from orchestrator.corpus.kaldi_inputs import read_given
from orchestrator.experiment.paths import DEV, TRAIN, Experiment
from orchestrator.experiment.stamps import GRAPH, SCHEDULE, Stamps, step_name
from orchestrator.objectives.nnet2 import Nnet2Options
from orchestrator.options import Options
from orchestrator.recipe.resolve import data_dir_of
from orchestrator.stages import facts
from orchestrator.stages.egs import EGS
from orchestrator.stages.shared_egs import borrowed_products, locate
from orchestrator.stages.step import Context, Outline, Step
from orchestrator.stages.train import COMBINE


def nnet2_steps(usual: list[Step], options: Options, outline: Outline) -> Iterator[Step]:
    experiment, own_work = Experiment(options.exp), {EGS: make_egs, GRAPH: import_graph}
    given = {step_name("cmvn", name): step_name("given", name) for name in outline.sizes}
    for step in usual:
        after = [given.get(name, name) for name in step.after]
        yield replace(step, work=own_work.get(step.name, step.work), after=after)
        if step.name in given:
            name, reads = step.set, [facts.given(step.set)]
            depends = [*step.facts, *reads, facts.given_archives(name)]
            yield Step(given[step.name], "features", index_given, depends, [step.name], reads=reads, set=name)
        elif step.name == COMBINE:
            after, files, reads = [COMBINE], [experiment.kaldi_model], [facts.BORROWED, facts.TREE]
            places = [*files, *(experiment.root / name for name in ("cmvn_opts", "tree", "phones.txt"))]
            yield Step(
                "export.nnet2",
                "combine",
                export,
                step.facts,
                after,
                after,
                reads=reads,
                outputs=files,
                places=places,
            )


def named_files(options: Options, sets: Iterable[str]) -> dict[str, list[Path]]:
    own, files = Nnet2Options.of(options), {}
    ali, lang = own.kaldi_dirs()
    model, phones = ali / "final.mdl", lang / "phones"
    files[facts.ALIGNMENTS] = [*ali.glob("ali.*.gz"), ali / "num_jobs", model, phones / "silence.csl"]
    files[facts.TREE] = [ali / "tree", ali / "phones.txt"]
    if graph := own.graph:
        files[facts.KALDI_GRAPH] = [
            graph / "HCLG.fst",
            graph / "words.txt",
            model,
            phones / "word_boundary.int",
        ]
    ivectors = [
        folder / name
        for folder in own.online_ivector_dir
        for name in ("ivector_online.scp", "ivector_period")
    ]
    for name in sets:
        files[facts.given(name)] = [data_dir_of(options, name) / "cmvn.scp", *ivectors]
    return files


def index_given(context: Context) -> list[Path]:
    from orchestrator.features import given

    options, name = context.options, context.step.set
    utterances, directory = read_data_dir(context.experiment.data(name)), context.experiment.features(name)
    ivectors = Nnet2Options.of(options).online_ivector_dir
    listed = read_given(data_dir_of(options, name), utterances, ivectors, options.cmvn)
    return given.index_given(directory, utterances, listed, context.plan.feature_config)


def make_egs(context: Context) -> list[Path]:
    from orchestrator.features.store import FeatureSet
    from orchestrator.objectives.nnet2.egs import write_aligned_egs

    sets = {name: FeatureSet(context.experiment.features(name), "none") for name in (TRAIN, DEV)}
    return write_aligned_egs(context.experiment.egs, sets, *Nnet2Options.of(context.options).kaldi_dirs())


def import_graph(context: Context) -> list[Path]:
    from orchestrator.decode import hmm

    own = Nnet2Options.of(context.options)
    assert own.graph and own.ali
    return hmm.import_graph(own.graph, own.ali / "final.mdl", context.experiment.graph, own.lang)


def export(context: Context) -> list[Path]:
    from orchestrator.objectives.nnet2.export import export_nnet2

    return export_nnet2(context.experiment, context.options)


def complete_for_kaldi(kept: Experiment, experiment: Experiment, options: Options) -> None:
    from orchestrator.objectives.nnet2.export import write_kaldi_model

    # The transition model is among the egs, which another experiment may have made anew.
    before = Experiment(experiment.root, locate(options).lender if options.egs_dir else None)
    schedule = Stamps(kept).read(SCHEDULE)
    if schedule and schedule.notes.get("borrowed", {}) in ({}, borrowed_products(before)):
        with suppress(FileNotFoundError):
            write_kaldi_model(kept, before.egs, options)
