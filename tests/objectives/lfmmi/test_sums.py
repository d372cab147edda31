"""The objective against sums over every path, which are written out from the definition."""

import functools
import itertools
import math
import shutil
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

from orchestrator.objectives.lfmmi.graphs import GraphMaker
from orchestrator.objectives.lfmmi.loss import ChainMinibatch, chain_scores, chain_terms, lfmmi
from orchestrator.objectives.lfmmi.phone_lm import EDGE, SILENCE
from orchestrator.options import Options
from orchestrator.runtime import c_sums
from orchestrator.runtime.device import Device
from orchestrator.runtime.forward_backward import Denominator
from orchestrator.runtime.minibatch import collate
from orchestrator.runtime.packing import Graph, pack_numerators
from orchestrator.units.lexicon import Lexicon

LEXICON = Lexicon({"A": [("a",), ("b", "a")], "B": [("b", "b")], "UNSAID": [("c",)]})
WORDS = list(LEXICON.pronunciations)
TEXT = [["A"], ["A", "B"], ["B", "A"], ["B"], [], ["A", "A"], ["A", "unknown"]]
KINDS = [
    {"phone_context": "monophone", "phone_lm_order": 2},
    {"phone_lm_order": 2},
    {"phone_lm_order": 3},
    {"phone_lm_order": 4, "num_extra_lm_states": 3},
]


def graph_maker(**options):
    return GraphMaker.estimate(
        LEXICON, TEXT, WORDS, Options(objective="lfmmi", min_biphone_count=1, **options)
    )


def supervised(maker, transcripts, lengths, leak=0.1, dtype=np.float64, l2=0.0, xent=0.0):
    device, (graph, shares) = Device("cpu"), maker.denominator()
    graphs = [Graph.of_units(maker.numerator(map(WORDS.index, each))) for each in transcripts]
    numerators = map(device.stage, pack_numerators(graphs, dtype))
    denominator = Denominator(Graph.of_units(graph, leak * shares), maker.tree.num_pdfs, device, dtype)
    plain = collate([np.zeros((each, 1)) for each in lengths], [np.zeros(0)] * len(lengths), 1, device)
    return ChainMinibatch(*vars(plain).values(), *numerators, denominator, l2, xent)


def random_logits(maker, utterances, frames, dtype=torch.float64):
    shape = utterances, frames, 2 * maker.tree.num_pdfs
    return 2 * torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def sum_over_durations(maker, phones, scores):
    """Of one phone sequence. It is 0 unless the n-gram has seen every step."""
    weight, history = 1.0, (EDGE,)
    for phone in (*phones, EDGE):
        followers = maker.lm.counts.get(history, {})
        weight *= followers.get(phone, 0) / (sum(followers.values()) or 1)
        history = maker.lm.after(history, phone)
    units = [maker.tree.unit(*pair) for pair in itertools.pairwise((SILENCE, *phones))]
    total = 0.0
    for cuts in itertools.combinations(range(1, len(scores)), len(phones) - 1):
        spans = zip(units, itertools.pairwise((0, *cuts, len(scores))), strict=True)
        total += math.exp(sum(scores[a, 2 * u] + scores[a + 1 : b, 2 * u + 1].sum() for u, (a, b) in spans))
    return weight * total


def ways_to_say(words):
    parts = [[(), ("sil",)]]
    for word in words:
        parts += [LEXICON.pronunciations[word], [(), ("sil",)]]
    numbers = {name: phone for phone, name in enumerate(["sil", *LEXICON.units])}
    return {tuple(numbers[name] for part in way for name in part) for way in itertools.product(*parts)} - {()}


@pytest.mark.parametrize("options", KINDS)
def test_the_objective_is_the_share_of_all_paths_that_say_the_transcript(options):
    maker, transcripts, lengths = graph_maker(**options), [["A", "B"], ["A"], [], ["B", "A"]], [5, 1, 3, 4]
    logits = random_logits(maker, 4, 6)
    minibatch = supervised(maker, transcripts, lengths, leak=0.0)
    expected = []
    for words, length, rows in zip(transcripts, lengths, logits.numpy(), strict=True):
        anything = (each for size in range(length) for each in itertools.product(range(4), repeat=size + 1))
        said, every = (
            sum(sum_over_durations(maker, phones, rows[:length]) for phones in sequences)
            for sequences in (ways_to_say(words), anything)
        )
        expected.append(math.log(said / every))
    assert chain_terms(logits, minibatch)[0].item() == pytest.approx(sum(expected), abs=1e-9)
    alone = [
        chain_terms(row[None], part)[0].item() for row, part in zip(logits, minibatch.split(4), strict=True)
    ]
    assert alone == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(("steps", "shares"), [(0, [0, 0]), (1, [0.5, 1]), (2, [1, 1])])
def test_the_first_steps_align_by_flattened_scores_and_report_the_true_objective(steps, shares):
    maker = graph_maker(phone_lm_order=3)
    minibatch, logits = supervised(maker, [["A", "B"], ["A"]], [12, 4]), random_logits(maker, 2, 12)
    early, scores = minibatch.after_random_start(steps), logits.detach().chunk(2, 2)[0]
    value = chain_terms(logits.requires_grad_(), early)[0]
    assert value == chain_terms(logits, minibatch)[0] and early.is_replayable == (steps == 2)
    flattened = scores * torch.tensor(shares)[:, None, None]
    said = minibatch.numerators(2).sum_paths(flattened, minibatch.output_frames)[1]
    rivals = minibatch.denominator.sum_paths(scores, minibatch.output_frames, [12, 4])[1]
    torch.testing.assert_close(torch.autograd.grad(value, logits)[0].chunk(2, 2)[0], said - rivals)


def test_a_leak_adds_a_jump_to_every_state_after_each_frame():
    maker = graph_maker(phone_lm_order=2)
    (graph, shares), logits = maker.denominator(), random_logits(maker, 1, 3)
    likelihoods, states = logits[0].exp().numpy(), range(len(graph.units))
    arcs = defaultdict(
        float, zip(zip(graph.sources, graph.targets, strict=True), np.exp(graph.weights), strict=True)
    )
    total = 0.0
    for path in itertools.product(itertools.product(states, states), repeat=3):
        weight, previous = 1.0, None
        for frame, (state, landing) in zip(likelihoods, path, strict=True):
            first, later = frame[2 * graph.units[state] :][:2]
            entering = math.exp(graph.initial[state]) if previous is None else arcs[previous, state]
            weight *= (entering * first + (previous == state) * later) * (
                (landing == state) + 0.3 * shares[landing]
            )
            previous = landing
        total += weight * math.exp(graph.final[previous])
    minibatch = supervised(maker, [["A"]], [3], leak=0.3)
    scores = logits[..., : maker.tree.num_pdfs]
    found, _ = minibatch.denominator.sum_paths(scores, minibatch.output_frames, [3])
    assert found.item() == pytest.approx(math.log(total), abs=1e-9)


@pytest.mark.parametrize("options", KINDS[::3])
def test_the_gradient(options):
    maker = graph_maker(**options)
    minibatch = supervised(maker, [["A", "B"], ["A"], ["UNSAID"]], [11, 1, 4], l2=0.1)
    logits = random_logits(maker, 3, 12).requires_grad_()
    assert torch.autograd.gradcheck(lambda each: chain_terms(each, minibatch), logits, fast_mode=True)


def test_the_regularisers_are_in_the_gradient_and_not_in_the_value():
    maker = graph_maker()
    plain = supervised(maker, [["A", "B"], ["A"]], [7, 3], dtype=np.float32)
    logits = random_logits(maker, 2, 8, torch.float32).requires_grad_()
    regularised = replace(plain, l2_regularize=0.2, xent_regularize=0.5)
    values = [lfmmi(logits, each) for each in (plain, regularised)]
    assert values[0] == values[1]
    chain, xent = logits.detach().chunk(2, 2)
    _, posteriors = plain.numerators(2).sum_paths(chain[:, :7], plain.output_frames)
    expected = torch.cat([-0.2 * chain[:, :7], 0.5 * (posteriors - xent[:, :7].softmax(2))], 2)
    expected[1, 3:] = 0
    (added,) = torch.autograd.grad(values[1] - values[0], logits)
    torch.testing.assert_close(added[:, :7], expected)


@pytest.mark.parametrize("size", [0.0, 1.0, 1000.0])
def test_a_long_utterance_in_bf16_gives_what_doubles_do(size):
    """A minute of speech, with a network that is new, wrong, or wrong and far out of range."""
    maker, words, results = graph_maker(), ["A", "B", "B"] * 30, []
    logits = (size * random_logits(maker, 1, 2000)).bfloat16()
    for dtype, given in (np.float32, logits.float()), (np.float64, logits.double()):
        value, _ = chain_terms(given.requires_grad_(), supervised(maker, [words], [2000], 1e-5, dtype))
        results.append((value.item(), torch.autograd.grad(value, given)[0].float()))
    assert results[0][0] == pytest.approx(results[1][0], rel=1e-4) and -math.inf < results[0][0] < 0
    torch.testing.assert_close(results[0][1], results[1][1], atol=0.01, rtol=0)


@pytest.mark.parametrize("text", [[[]], [["UNSAID"]]], ids=["silence", "one word"])
@pytest.mark.parametrize("words", [[], ["UNSAID"], ["A", "B"]])
def test_the_least_text_and_the_least_leak_leave_any_transcript_a_finite_objective(text, words):
    """Graphs with no arc, utterances with no frame to spare, and phones that the denominator lacks."""
    maker = GraphMaker.estimate(LEXICON, text, WORDS, Options(objective="lfmmi", min_biphone_count=1))
    fewest = max(1, sum(min(map(len, LEXICON.pronunciations[word])) for word in words))
    minibatch = supervised(maker, [words] * 2, [fewest, 9], 1e-8, np.float32)
    scores = chain_scores(100 * random_logits(maker, 2, 9, torch.float32))
    lengths = minibatch.output_frames
    for log_sums, posteriors in (
        minibatch.numerators(2).sum_paths(scores, lengths),
        minibatch.denominator.sum_paths(scores, lengths, minibatch.output_counts),
    ):
        assert log_sums.abs().max() < 1000
        torch.testing.assert_close(posteriors.sum(2), (torch.arange(9) < lengths[:, None]).float())


@pytest.mark.parametrize("options", KINDS)
def test_the_denominator_is_a_distribution_and_survives_its_file(options, tmp_path):
    graph_maker(**options).write(tmp_path)
    maker = GraphMaker.read(tmp_path)
    assert maker == graph_maker(**options)
    graph, _ = maker.denominator()
    leaving = np.bincount(graph.sources, np.exp(graph.weights), len(graph.units)) + np.exp(graph.final)
    assert leaving == pytest.approx(1) and np.exp(graph.initial).sum() == pytest.approx(1)


def test_counts_are_shared_among_pronunciations_and_pauses():
    options = Options(objective="lfmmi", phone_lm_order=2)
    counts = GraphMaker.estimate(LEXICON, [["A"]] * 10, [], options).lm.counts
    assert counts[EDGE,] == pytest.approx({SILENCE: 8, 1: 1, 2: 1})
    assert counts[1,] == pytest.approx({SILENCE: 8, EDGE: 2})


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("options", KINDS[::3])
@pytest.mark.parametrize("utterances", [1, 3, 10])
def test_the_sums_in_c_are_those_in_torch(options, utterances, monkeypatch):
    maker, random = graph_maker(**options), np.random.default_rng(utterances)
    transcripts = [list(random.choice(["A", "B"], random.integers(5))) for _ in range(utterances)]
    lengths = random.integers(8, 30, utterances).tolist()
    minibatch = supervised(maker, transcripts, lengths, dtype=np.float32)
    scores = chain_scores(random_logits(maker, utterances, 30, torch.float32))
    numerators, frames = minibatch.numerators(utterances), minibatch.output_frames
    assert c_sums.serves(scores)
    in_c = (
        c_sums.sum_numerators(scores, frames, numerators),
        minibatch.denominator.sum_paths(scores, frames, lengths),
    )
    monkeypatch.setattr(c_sums, "serves", lambda scores: False)
    in_torch = numerators.sum_paths(scores, frames), minibatch.denominator.sum_paths(scores, frames, lengths)
    torch.testing.assert_close(in_c, in_torch, atol=1e-4, rtol=1e-5)


def test_a_path_that_trails_by_more_than_a_double_holds_still_counts():
    """Staying in the first pause leads for 20 frames, and then loses to having said the word at once."""
    maker = graph_maker(phone_context="monophone")
    minibatch = supervised(maker, [["B"], ["B"]], [62, 5], dtype=np.float32)
    scores = torch.full((2, 62, maker.tree.num_pdfs), -30.0)
    scores[0, :20, :2], scores[0, :20, 4:6] = 30, -29
    scores[0, 20:, 5] = 30
    scores[0, 20:, 4] = -1e4
    graphs = minibatch.numerators(2)
    found, expected = (graphs.sum_paths(each, minibatch.output_frames) for each in (scores, scores.double()))
    torch.testing.assert_close(found, expected, check_dtype=False, atol=1e-3, rtol=1e-5)


def test_without_a_compiler_torch_does_the_sums(monkeypatch, capfd):
    monkeypatch.setenv("CC", "no-such-compiler")
    for name in ("_can_compile", "_library"):
        monkeypatch.setattr(c_sums, name, functools.cache(getattr(c_sums, name).__wrapped__))
    maker = graph_maker()
    logits = random_logits(maker, 1, 9)
    found, expected = (
        chain_terms(given, supervised(maker, [["A"]], [9], dtype=dtype))[0].item()
        for given, dtype in ((logits.float(), np.float32), (logits, np.float64))
    )
    assert found == pytest.approx(expected, rel=1e-4)
    assert capfd.readouterr().err.count("Install gcc") == 1
