"""A network, its optimiser and one minibatch of noise, for the benchmarks of a training step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from orchestrator.networks import build_network, network_options
from orchestrator.networks.base import Network
from orchestrator.objectives.lfmmi.batches import Supervisor
from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.optimizers import build_optimizer
from orchestrator.optimizers.base import JobOptimizer
from orchestrator.options import Options
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.minibatch import Minibatch, collate
from orchestrator.train.tasks import Steps
from orchestrator.units.lexicon import Lexicon

FEATURE_DIM, UNITS = 40, 40
_FRAMES_PER_PHONE, _PHONES_PER_WORD = 10, 4


class MadeUpJob(NamedTuple):
    network: Network
    optimizer: JobOptimizer
    minibatch: Minibatch
    steps: Steps


def made_up_graphs(phones: int, histories: int) -> GraphMaker:
    """35 phones and 1,000 histories of three give a denominator of about 50,000 arcs."""
    random, options = np.random.default_rng(0), Options(objective="lfmmi", num_extra_lm_states=histories)
    spellings = random.integers(phones, size=(100 * phones, _PHONES_PER_WORD))
    lexicon = Lexicon({str(word): [tuple(map(str, each))] for word, each in enumerate(spellings)})
    text = random.integers(len(spellings), size=(120 * phones, 10)).astype(str).tolist()
    return GraphMaker.estimate(lexicon, text, lexicon.pronunciations, options)


def made_up_job(
    options: Options,
    device: Device,
    frames: int,
    maker: GraphMaker | None = None,
    transcripts: Sequence[Any] | None = None,
) -> MadeUpJob:
    """LF-MMI needs the `maker`. Unless they are given, the transcripts are spoken at the usual pace."""
    random, rows = np.random.default_rng(0), options.minibatch_size
    description = {**network_options(options), "feature_dim": FEATURE_DIM, "units": [""] * UNITS}
    precision = device.choose_precision(options.precision)
    steps = Steps(options=options, learning_rate=options.final_effective_lrate, precision=precision)
    if transcripts is None:
        labels = frames // _FRAMES_PER_PHONE // (_PHONES_PER_WORD if maker else 1)
        transcripts = list(random.integers(1, len(maker.words) if maker else UNITS + 1, (rows, labels)))
    features = list(random.standard_normal((len(transcripts), frames, FEATURE_DIM), np.float32))
    minibatch = collate(features, transcripts, options.frame_subsampling_factor, device)
    if maker:
        description["num_pdfs"] = maker.tree.num_pdfs
        minibatch = Supervisor(maker, options, device).supervise(minibatch, transcripts)
    network = build_network(description).to(device.torch)
    optimizer = build_optimizer(network, options)
    optimizer.start_job(0, steps.learning_rate, DTYPES[precision])
    return MadeUpJob(network, optimizer, minibatch.to(device), steps)
