"""A chain directory, whether `korch chain` or Kaldi has trained it, in the form that korch runs."""

from pathlib import Path

import numpy as np

from orchestrator.corpus.cmvn_opts import cmvn_of_model
from orchestrator.decode.hmm import import_graph
from orchestrator.errors import InputError, KorchError
from orchestrator.experiment.model_file import write_model
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.nodes import OUTPUT
from orchestrator.kaldi.nnet3.weights import describe, tensors_of

_SUBSAMPLING = "frame_subsampling_factor"


def is_chain_dir(path: Path) -> bool:
    return (path / _SUBSAMPLING).is_file() and (path / "final.mdl").is_file()


def convert_chain_dir(path: Path, graph: Path | None, network: Path, graph_directory: Path) -> None:
    source, graph = path / "final.mdl", graph or path / "graph"
    if not (graph / "HCLG.fst").is_file():
        raise KorchError(
            f"there is no {graph / 'HCLG.fst'}. Add --graph DIR, with what utils/mkgraph.sh has made."
        )
    if (path / "online_cmvn").exists():
        raise KorchError(
            f"{path} was trained with --online-cmvn true, which korch lacks. Decode it with Kaldi."
        )
    if not (cmvn := cmvn_of_model(source)):
        raise InputError(path / "cmvn_opts", None, "no such file. Copy it from the egs of the model.")
    if (subsampling := (path / _SUBSAMPLING).read_text().strip()) not in tuple("12345678"):
        raise InputError(path / _SUBSAMPLING, None, "it should hold one small number, such as 3.")
    model = read_nnet3(source)
    if np.size(model.priors):
        raise InputError(source, None, "it has priors, so it is not a chain model. Decode it with Kaldi.")
    description = describe(model, int(subsampling), [OUTPUT]) | cmvn | {"ivector_dim": model.ivector_dim}
    write_model(network, tensors_of(model, description), {"network": description}, durable=False)
    # mkgraph.sh copies the word boundaries from the lang directory.
    import_graph(graph, source, graph_directory, graph)
