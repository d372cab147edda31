from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.egs.index import Egs
from orchestrator.kaldi.matrix import encode_matrix, write_entry
from orchestrator.kaldi.nnet2 import Nnet2, read_nnet2, write_nnet2
from orchestrator.networks import build_network, network_options
from orchestrator.objectives.nnet2 import weights as pnorm_weights
from orchestrator.objectives.nnet2.chunks import (
    NO_LABEL,
    FramePool,
    chunk_frames,
    count_labels,
    deal_piece,
    spread_evenly,
)
from orchestrator.objectives.nnet2.lda import Lda
from orchestrator.objectives.nnet2.loss import ce, chunk_minibatch
from orchestrator.optimizers import build_optimizer
from orchestrator.optimizers.preconditioner import Preconditioner, finish_minibatch, reestimate
from orchestrator.options import Options
from orchestrator.runtime.device import DTYPES, Device
from orchestrator.runtime.minibatch import collate
from orchestrator.runtime.worker_state import WorkerState, load, to_host
from orchestrator.slots.worker import JobContext
from orchestrator.train.job import run_steps
from orchestrator.train.tasks import Steps
from tests.kaldi.archives import read_matrices
from tests.runtime.recording import capture

OPTIONS = Options(
    objective="ce",
    splice_indexes="layer0/-1:0:1 layer1/-1:2 layer2/-3:3",
    pnorm_input_dim=48,
    pnorm_output_dim=12,
)
PRECONDITIONING = {
    "RankIn": 20,
    "RankOut": 30,
    "UpdatePeriod": 4,
    "NumSamplesHistory": 2000.0,
    "Alpha": 4.0,
    "MaxChangePerSample": 0.075,
}


def network_of(description, weights):
    network = build_network({**network_options(OPTIONS), **description})
    load(network.state_dict(), weights)
    return network


def new_model(ivector_dim=0, mix_up=0, **changes):
    description = pnorm_weights.describe({**network_options(OPTIONS), **changes}, 10, ivector_dim, 10**6)
    random, dim = np.random.default_rng(0), pnorm_weights.spliced_dim(description)
    lda, counts = random.normal(0, 0.3, (dim, dim + 1)), random.integers(0, 1000, 728)
    model = pnorm_weights.grown(
        *pnorm_weights.first_model(description, lda, counts, 0), {"layers": 3, "mix_up": 0}, 0
    )
    model[1]["output.weight"] *= 10
    return pnorm_weights.grown(*model, {"layers": 3, "mix_up": mix_up}, 0)


def export(an4, path, description, weights, rate=0.01):
    transitions = read_nnet2(an4 / "expected/nnet2_tiny/final.mdl").transitions
    tensors = pnorm_weights.reordered(description, weights, for_kaldi=True)
    write_nnet2(path, Nnet2(transitions, description, tensors), rate, PRECONDITIONING)


def imported(path):
    model = read_nnet2(path)
    return network_of(model.shape, pnorm_weights.reordered(model.shape, model.tensors, for_kaldi=False))


@torch.no_grad()
def logits_of(network, matrices):
    network.eval()
    batch = collate(matrices, [np.zeros(0)] * len(matrices), 1, Device("cpu"), network.margins)
    padded = network(batch.features, batch.output_frames)
    return [rows[None, : len(matrix)] for rows, matrix in zip(padded, matrices, strict=True)]


def write_archive(path, matrices):
    with path.open("wb") as stream:
        for number, matrix in enumerate(matrices):
            write_entry(stream, f"u{number:04}", encode_matrix(matrix))


def examples(network, count, width=1, seed=0):
    random = np.random.default_rng(seed)
    frames = chunk_frames(width, network.label_stride, network.margins)
    features = random.standard_normal((count, frames, 10), np.float32)
    return features, random.integers(0, 728, (count, width))


def train(network, batches, *, rate=0.01, device="cpu", splits=1, precision="fp32", **changes):
    worker = WorkerState(Device(device))
    options = OPTIONS.model_copy(update={"precondition_rank_out": 30, **changes})
    job = Steps(options=options, learning_rate=rate, precision=precision)
    built = build_optimizer(network.to(device), options)
    built.start_job(0, rate, DTYPES[precision])
    minibatches = [chunk_minibatch(*batch, worker.device).to(worker.device) for batch in batches]
    total, labels = run_steps(worker, network, built, minibatches, job, JobContext(splits))
    return total / labels


def test_the_forward_pass_is_kaldis(an4):
    folder = an4 / "expected/nnet2_tiny"
    network = imported(folder / "final.mdl")
    inputs, posteriors, likelihoods = (
        [matrix for _, matrix in read_matrices(folder / f"{name}.ark")]
        for name in ("input", "logpost", "loglikes")
    )
    for logits, posterior, likelihood in zip(
        logits_of(network, inputs), posteriors, likelihoods, strict=True
    ):
        np.testing.assert_allclose(logits.log_softmax(2)[0], posterior, atol=1e-4, rtol=0)
        np.testing.assert_allclose(network.scores(logits).log_softmax(2)[0], likelihood, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"mix_up": 1500}, {"ivector_dim": 3}, {"pnorm_output_dim": 48}])
def test_kaldi_computes_from_an_export_what_korch_does(an4, kaldi, tmp_path, changes):
    model = new_model(**changes)
    assert sum(model[0]["mixtures"]) == changes.get("mix_up", 728)
    export(an4, tmp_path / "final.mdl", *model)
    inputs = [np.random.default_rng(0).standard_normal((frames, 10), np.float32) for frames in (37, 1, 6)]
    write_archive(tmp_path / "input.ark", inputs)
    kaldi("nnet-am-compute --apply-log=true final.mdl ark:input.ark ark:output.ark")
    for network in (network_of(*model), imported(tmp_path / "final.mdl")):
        for logits, (_, theirs) in zip(
            logits_of(network, inputs), read_matrices(tmp_path / "output.ark"), strict=True
        ):
            np.testing.assert_allclose(logits.log_softmax(2)[0], theirs, atol=1e-4, rtol=0)


def test_mixing_up_and_the_last_touches_leave_the_posteriors():
    inputs = [np.random.default_rng(0).standard_normal((30, 10), np.float32)]
    plain, mixed = network_of(*new_model()), network_of(*new_model(mix_up=2000))
    before = logits_of(plain, inputs)[0].log_softmax(2)
    torch.testing.assert_close(logits_of(mixed, inputs)[0].log_softmax(2), before, atol=0.05, rtol=0)
    plain.finish([before[0].exp()])
    torch.testing.assert_close(logits_of(plain, inputs)[0].log_softmax(2), before)
    torch.testing.assert_close(plain.priors, before[0].exp().mean(0))


@pytest.mark.parametrize(("rate", "steps"), [(0.001, 16), (0.05, 2)])
def test_steps_are_those_of_nnet_train_simple(an4, kaldi, tmp_path, rate, steps):
    """ReLU units are in Kaldi's order, so the preconditioners start alike.

    The higher rate meets the cap. After a dozen such steps, rounding sets two of Kaldi's own runs 10% apart.
    """
    model = new_model(pnorm_output_dim=48)
    network = network_of(*model)
    export(an4, tmp_path / "0.mdl", *model, rate)
    batches = [examples(network, 64, seed=step) for step in range(steps)]
    with (tmp_path / "egs").open("w") as stream:
        for features, labels in batches:
            for rows, (label,) in zip(features, labels, strict=True):
                matrix = "\n".join(" ".join(map(str, row)) for row in rows)
                stream.write(
                    f"eg <NnetExample> <Lab1> [ {label} ]\n<InputFrames> [\n{matrix} ]\n"
                    f"<LeftContext> {network.margins[0]} <SpkInfo> [ ]\n</NnetExample> "
                )
    # Kaldi compresses the examples, so both sides are given what that leaves.
    text = kaldi("nnet-copy-egs ark:egs ark:egs.ark && nnet-copy-egs ark:egs.ark ark,t:-")
    values = [part.partition("]")[0].split()[1:] for part in text.split("<InputFrames>")[1:]]
    features = np.array(values, np.float32).reshape(steps, 64, -1, 10)
    kaldi("nnet-train-simple --minibatch-size=64 0.mdl ark:egs.ark 1.mdl")
    batches = [(rows, labels) for rows, (_, labels) in zip(features, batches, strict=True)]
    train(network, batches, rate=rate, max_relative_change=0)
    theirs = read_nnet2(tmp_path / "1.mdl").tensors
    for name, ours in to_host(network.state_dict()).items():
        moved = np.linalg.norm(model[1][name] - theirs[name])
        assert np.linalg.norm(ours - theirs[name]) <= 0.005 * moved, name


@pytest.mark.parametrize("splits", [1, 2])
def test_examples_that_pull_one_way_move_a_hidden_layer_little_where_kaldis_cap_lets_it_leap(splits):
    """Such steps make the sre10 recipe's network diverge. One that is only noise stays whole."""

    def shares(agree, rate, **changes):
        _, before = model = new_model(pnorm_output_dim=48)
        network = network_of(*model)
        features, labels = examples(network, 512)
        if agree:
            features, labels = features[:1].repeat(512, 0), labels[:1].repeat(512, 0)
        else:
            # The gradients of labels that are drawn from the network's own posteriors have a mean of zero.
            posteriors = network(torch.from_numpy(features), None)[:, 0].softmax(1)
            labels = torch.multinomial(posteriors, 1, generator=torch.Generator().manual_seed(0)).numpy()
        train(network, [(features, labels)], rate=rate, splits=splits, **changes)
        after = to_host(network.state_dict())
        names = [f"{layer}.weight" for layer in ("layers.0", "layers.1", "layers.2", "output")]
        return [np.linalg.norm(after[name] - before[name]) / np.linalg.norm(before[name]) for name in names]

    kaldis, ours = shares(True, 0.008, max_relative_change=0), shares(True, 0.008)
    assert min(kaldis) > 0.5 and ours[3] == kaldis[3]
    np.testing.assert_allclose(ours[:3], 0.03, rtol=0.05)
    assert shares(False, 0.003)[2] == shares(False, 0.003, max_relative_change=0)[2] > 0.04


def test_the_preconditioner_damps_the_strong_direction_and_keeps_the_norm():
    random = torch.Generator().manual_seed(0)
    preconditioner = Preconditioner(200, 4, 4.0, 2000.0, torch.float32, torch.device("cpu"))
    strong = torch.nn.functional.normalize(torch.randn(200, generator=random), dim=0)
    # A first minibatch of zeros is what lower layers get under an output layer of zeros.
    for scale in [0] + [1] * 30:
        rows = scale * (
            torch.randn(64, 200, generator=random) + 50 * torch.randn(64, 1, generator=random) * strong
        )
        result, part = preconditioner.apply(rows, learns=True)
        result *= finish_minibatch({preconditioner: [part]})
        reestimate([preconditioner])
    torch.testing.assert_close(result.norm(), rows.norm(), rtol=1e-3, atol=0)
    assert (result @ strong).norm() < 0.2 * (rows @ strong).norm()


def test_plain_sgd_follows_the_gradient_of_the_p_norm():
    network, reference = network_of(*new_model()), network_of(*new_model())
    features, labels = examples(network, 8, width=4)
    labels[0, 2:] = NO_LABEL
    for layer in reference.layers:
        # Takes torch's own norm in place of the hand-written one.
        layer._power = 2 + 1e-9
    logits = reference(torch.from_numpy(features), None).flatten(0, 1)
    torch.nn.functional.cross_entropy(
        logits, torch.from_numpy(labels).ravel(), ignore_index=-1, reduction="sum"
    ).backward()
    train(network, [(features, labels)], rate=1e-3, optimizer="sgd")
    for ours, start in zip(network.layers.parameters(), reference.layers.parameters(), strict=True):
        torch.testing.assert_close(ours, start - 1e-3 * start.grad, atol=1e-6, rtol=0)


@pytest.mark.parametrize("precision", DTYPES)
def test_each_precision_learns(precision):
    network = network_of(*new_model(mix_up=800))
    batch = examples(network, 8, width=2)
    assert train(network, [batch], precision=precision) < -6
    train(network, [batch] * 60, precision=precision)
    assert train(network, [batch], precision=precision) > -3


def test_a_split_minibatch_takes_nearly_the_same_steps():
    """Not quite: a job's first estimate of the preconditioners is from the first part."""
    start, whole, split = (network_of(*new_model()) for _ in range(3))
    batches = [examples(whole, 128, width=2, seed=step) for step in range(6)]
    train(whole, batches, rate=0.001)
    train(split, batches, rate=0.001, splits=2)
    for before, one, other in zip(*(each.layers.parameters() for each in (start, whole, split)), strict=True):
        assert (one - other).norm() < 0.15 * (one - before).norm()


@pytest.mark.parametrize("precision", DTYPES)
def test_only_the_eigenproblem_reads_from_the_device(precision, monkeypatch):
    waits = []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda own: waits.append(1) or torch.full(own.shape, torch.nan))
    network = network_of(*new_model(ivector_dim=3, mix_up=800))
    objective = train(
        network, [examples(network, 4, width=2)] * 14, device="meta", splits=2, precision=precision
    )
    assert objective.is_meta and len(waits) == 8 * 3 + 10 + 1


@pytest.mark.parametrize(
    ("name", "precision", "parts"), [("natural", "fp32", 1), ("natural", "bf16", 2), ("sgd", "fp32", 1)]
)
def test_replayed_steps_have_the_bits_of_eager_ones_from_job_to_job(name, precision, parts):
    def train_jobs(replayed):
        network, device, graphs = network_of(*new_model(ivector_dim=3, mix_up=800)), Device("cpu"), {}
        optimizer = build_optimizer(network, Options(objective="ce", optimizer=name))
        minibatch = chunk_minibatch(*examples(network, 8, width=2), device)
        frames, total = torch.zeros(()), torch.zeros(())

        def launch():
            for part in minibatch.split(parts):
                with device.autocast(precision):
                    logits = network(part.features, part.output_frames)
                optimizer.backward(objective := ce(logits, part), frames)
                total.add_(objective.detach())
            optimizer.step()

        # The second rate meets the cap, which goes by the frames.
        for before, rate in ((0, 0.001), (50, 0.05)):
            optimizer.start_job(before, rate, DTYPES[precision])
            for step in range(14):
                features, labels = examples(network, 8, width=2, seed=before + step)
                minibatch.features.copy_(torch.from_numpy(features))
                minibatch.labels.copy_(torch.from_numpy(labels))
                frames.fill_(16 - step % 2)
                variant = optimizer.begin_step()
                if variant is None or not replayed:
                    launch()
                else:
                    graphs[variant] = graphs.get(variant) or capture(launch)
                    graphs[variant]()
                optimizer.end_step()
        assert len(graphs) == replayed * (2 if name == "natural" else 1) and optimizer.steps == 64
        return network.state_dict(), total

    torch.testing.assert_close(train_jobs(replayed=True), train_jobs(replayed=False), atol=0, rtol=0)


def test_a_backward_pass_that_fails_leaves_nothing_in_the_step():
    def weights(failing):
        network = network_of(*new_model())
        optimizer = build_optimizer(network, Options(objective="ce", optimizer="sgd"))
        optimizer.start_job(0, 0.01, torch.float32)
        minibatch = chunk_minibatch(*examples(network, 8), Device("cpu"))
        optimizer.begin_step()
        if failing:
            with (
                network.layers[1].register_full_backward_hook(lambda *_: 1 / 0),
                pytest.raises(ZeroDivisionError),
            ):
                optimizer.backward(ce(network(minibatch.features, None), minibatch), 8)
        optimizer.backward(ce(network(minibatch.features, None), minibatch), 8)
        optimizer.step()
        return network.state_dict()

    torch.testing.assert_close(weights(failing=True), weights(failing=False), atol=0, rtol=0)


def test_decoding_between_jobs_frees_no_index_that_a_graph_reads():
    network = network_of(*new_model())
    picks = network._picks_for(7, torch.device("cpu"))
    for frames in (5, 30):
        logits_of(network, [np.zeros((frames, 10), np.float32)])
    assert network.train()._picks_for(7, torch.device("cpu")) is picks
    assert len(network._picks) == 2


def test_the_lda_is_kaldis(an4, kaldi, tmp_path):
    random, model = np.random.default_rng(0), an4 / "exp/tri3_ali/final.mdl"
    ids = random.integers(1, 2000, 3000)
    pdfs = read_nnet2(an4 / "expected/nnet2_tiny/final.mdl").transitions.ids.pdf[ids]
    rows = (random.normal(size=(728, 6))[pdfs] + random.normal(size=(3000, 6))) @ random.normal(
        0, 0.3, (6, 6)
    ) + 3
    write_archive(tmp_path / "feats.ark", [rows.astype(np.float32)])
    (tmp_path / "ali").write_text(f"u0000 {' '.join(map(str, ids))}\n")
    kaldi(
        f"ali-to-post ark:ali ark:- | acc-lda {model} ark:feats.ark ark:- acc && echo -n 'lda ' > lda.ark && "
        "nnet-get-feature-transform --within-class-factor=0.0001 --dim=5 - acc >> lda.ark"
    )
    lda = Lda(728, 6)
    lda.add(rows, pdfs)
    ours, ((_, theirs),) = lda.transform(5, 0.0001), read_matrices(tmp_path / "lda.ark")
    np.testing.assert_allclose(ours * np.sign(ours[:, :1] * theirs[:, :1]), theirs, atol=1e-3)


@pytest.mark.parametrize(
    ("longest", "width", "stride", "pieces"),
    [(30, 4, 1, 7), (30, 1, 6, 3), (40_000, 8, 1, 5), (30, 2, 9, 4), (100, 4, 3, 5)],
)
def test_an_epoch_has_each_label_once_with_its_own_context(longest, width, stride, pieces):
    frames = np.random.default_rng(0).integers(1, longest, 40)
    ends = np.cumsum(frames)
    egs = Egs(np.arange(40), frames, ends, np.arange(ends[-1]), [])
    own_labels = SimpleNamespace(dim=1, read_into=lambda row, out: np.copyto(out[:, 0], egs.labels_of(row)))
    seen = []
    for piece in range(pieces, 2 * pieces):
        utterances, chunks = deal_piece(frames, width, pieces, 0, piece, stride)
        chunks = spread_evenly(egs, chunks)
        pool = FramePool(egs, utterances, own_labels)
        features, labels = pool.cut(chunks, width, (2, 1), stride)
        seen.append(labels[labels != NO_LABEL])
        assert len(seen[-1]) == count_labels(frames, chunks, width, stride)
        assert np.array_equal(features[:, 2:-1:stride, 0][labels != NO_LABEL], seen[-1])
        assert np.array_equal(features[:, 0, 0], np.maximum(labels[:, 0] - 2, (ends - frames)[chunks[:, 0]]))
    assert np.array_equal(np.sort(np.concatenate(seen)), egs.labels)


def test_each_minibatch_has_its_share_of_each_label():
    labels = np.random.default_rng(0).choice(4, 6400, p=[0.5, 0.3, 0.15, 0.05])
    egs = Egs(np.arange(1), np.array([6400]), np.array([6400]), labels, [])
    chunks = spread_evenly(egs, deal_piece(egs.frames, 1, 1, 0, 0)[1])
    counts = [np.bincount(each, minlength=4) for each in labels[chunks[:, 1]].reshape(50, 128)]
    assert abs(counts - np.bincount(labels) / 50).max() < 4


@pytest.mark.parametrize(("stored", "stride", "rows"), [(True, 6, [10, 5, 4]), (False, 1, [13, 8, 4])])
def test_a_chunks_labels_share_rows_and_get_their_own_outputs(stored, stride, rows):
    """A model whose description has no stride goes on with next-door labels."""
    description, weights = new_model()
    if not stored:
        del description["label_stride"]
    network, counts = network_of(description, weights), []
    features = torch.from_numpy(examples(network, 1, width=4)[0])
    for layer in network.layers:
        layer.register_forward_hook(lambda _layer, _inputs, outputs: counts.append(len(outputs)))
    in_training = network(features, None)
    assert counts == rows
    torch.testing.assert_close(in_training, network.eval()(features, None)[:, ::stride], atol=1e-4, rtol=0)
