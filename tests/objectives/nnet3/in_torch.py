"""Runs a Kaldi model in this process."""

import torch

from orchestrator.kaldi.nnet3.acceptors import read_den_fst
from orchestrator.kaldi.nnet3.cegs import read_entries
from orchestrator.kaldi.nnet3.model import read_nnet3
from orchestrator.kaldi.nnet3.weights import describe, tensors_of
from orchestrator.objectives.nnet3.batches import grouped, read_chunks
from orchestrator.objectives.nnet3.loss import Weighting, denominator_graph
from orchestrator.objectives.nnet3.network import Nnet3Network
from orchestrator.objectives.nnet3.rules import MinibatchSizes
from orchestrator.runtime.device import Device
from orchestrator.runtime.forward_backward import Denominator


def network_of(path):
    model = read_nnet3(path)
    description = describe(model, 3)
    network = Nnet3Network(description)
    network.load_state_dict(
        {name: torch.tensor(each) for name, each in tensors_of(model, description).items()}
    )
    return network.eval()


def minibatches(tdnn, egs, network, sizes="1:64", shift=0, l2=0.0, deriv_weights=True, device="cpu"):
    device = Device(device)
    graph = denominator_graph(read_den_fst(tdnn / "den.fst", 240), 0.1)
    weighting = Weighting(Denominator(graph, 240, device), l2, 0.1, deriv_weights)
    for entries in grouped(read_entries(egs), MinibatchSizes.parse(sizes)):
        yield read_chunks(entries, shift, network, weighting, device).to(device)
