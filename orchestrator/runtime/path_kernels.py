"""The forward-backward algorithm in Triton, for LF-MMI and CTC. `path_sums.py` launches these kernels.

A program sweeps over the frames of one utterance, in one graph and one direction, with a thread for each
state of a block. Its threads exchange values through global memory, so a barrier stands between each write
and the reads of other threads, and between those and the next write. No program waits for another.

Numerators sum logarithms (`LOG`), and the denominator probabilities, as in `train/forward_backward.py`.
Loops are `while`, since Triton's interpreter cannot take the `range` of an argument under numpy 2.5.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from orchestrator.runtime import packing

INITIAL, FINAL, LOOP, LEAK = map(tl.constexpr, (packing.INITIAL, packing.FINAL, packing.LOOP, packing.LEAK))
BUNDLE = tl.constexpr(packing.BUNDLE)
# A frame of the trellis has a row of states for each: the paths up to the frame's end that entered the state
# in it, those that stayed there, and the paths from the state on.
ENTERED, STAYED, ONWARD, TRELLIS_ROWS = map(tl.constexpr, range(4))
# Finite, so that the difference of two is a number.
IMPOSSIBLE = tl.constexpr(-1e30)
# A smaller posterior is not worth an atomic addition.
NEGLIGIBLE = tl.constexpr(1e-12)


def _kernel(function):
    """Compiled once, whatever the sizes and the alignment of a minibatch."""
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return triton.jit(function, do_not_specialize=[name for name in names if not name.isupper()])


@triton.jit
def _times(a, b, LOG: tl.constexpr):
    return a + b if LOG else a * b


@triton.jit
def _over(a, b, LOG: tl.constexpr):
    return a - b if LOG else a / b


@triton.jit
def _plus(a, b, LOG: tl.constexpr):
    return tl.maximum(a, b) + tl.log(1.0 + tl.exp(-tl.abs(a - b))) if LOG else a + b


@triton.jit
def _total(values, LOG: tl.constexpr):
    if LOG:
        largest = tl.max(values, 0)
        total = largest + tl.log(tl.sum(tl.exp(values - largest), 0))
    else:
        total = tl.sum(values, 0)
    return total


@triton.jit
def _nothing(LOG: tl.constexpr, BLOCK: tl.constexpr):
    return tl.full([BLOCK], IMPOSSIBLE if LOG else 0.0, tl.float32)


@triton.jit
def _values(pointers, live, LOG: tl.constexpr):
    return tl.load(pointers, live, IMPOSSIBLE if LOG else 0.0)


@triton.jit
def _weights(pointers, live, LOG: tl.constexpr):
    weights = tl.load(pointers, live, 0.0)
    return tl.where(weights > 0, tl.log(tl.maximum(weights, 1e-37)), IMPOSSIBLE) if LOG else weights


@triton.jit
def _likelihoods(scores, pdfs, live, limit, LOG: tl.constexpr):
    score = tl.load(scores + tl.load(pdfs, live, 0)).to(tl.float32)
    # Unlike tl.clamp, this keeps a NaN, by which a diverged job is known.
    score = tl.where(score > limit, limit, tl.where(score < -limit, -limit, score))
    return score if LOG else tl.exp(score)


@triton.jit
def _sum_arcs(sent, neighbours, weights, live, rows, depth, LOG: tl.constexpr, BLOCK: tl.constexpr):
    total = _nothing(LOG, BLOCK)
    if LOG:
        arc = 0
        while arc < depth:
            value = tl.load(sent + tl.load(neighbours + arc * rows, live, 0))
            total = _plus(total, value + _weights(weights + arc * rows, live, LOG), LOG)
            arc += 1
    else:
        # The arcs stream past the first cache, which is left to the values that they look up.
        for arc in tl.static_range(BUNDLE):
            neighbour = tl.load(neighbours + arc * rows, live, 0, cache_modifier=".cg")
            total += tl.load(sent + neighbour) * tl.load(
                weights + arc * rows, live, 0.0, cache_modifier=".cg"
            )
    return total


@triton.jit
def _sum_bundles(sent, neighbours, weights, levels, rows, height, BLOCK: tl.constexpr):
    """Fills the denominator's rows that come after its states."""
    level = 1
    while level < height:
        start, end = tl.load(levels + level - 1), tl.load(levels + level)
        while start < end:
            row = start + tl.arange(0, BLOCK)
            total = _sum_arcs(sent, neighbours + row, weights + row, row < end, rows, BUNDLE, False, BLOCK)
            tl.store(sent + row, total, row < end)
            start += BLOCK
        tl.debug_barrier()
        level += 1


@triton.jit
def _forward(
    scores, stride, length, limit, pdfs, state_weights, neighbours, arc_weights, levels,
    states, rows, depth, sent, trellis, scales, LOG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`scales` gets the logarithm of each frame's total, and then that of the final weights."""
    start = 0
    while start < states:
        state = start + tl.arange(0, BLOCK)
        live = state < states
        tl.store(sent + state, _weights(state_weights + INITIAL * states + state, live, LOG), live)
        start += BLOCK
    tl.debug_barrier()

    time = 0
    while time < length:
        if not LOG:
            _sum_bundles(sent, neighbours, arc_weights, levels, rows, depth, BLOCK)
        totals, start = _nothing(LOG, BLOCK), 0
        while start < states:
            state = start + tl.arange(0, BLOCK)
            live = state < states
            entering = _likelihoods(scores, pdfs + state, live, limit, LOG)
            looping = _likelihoods(scores, pdfs + states + state, live, limit, LOG)
            looping = _times(looping, _weights(state_weights + LOOP * states + state, live, LOG), LOG)
            stayed = _times(_values(sent + state, live, LOG), looping, LOG)
            arrived = _sum_arcs(sent, neighbours + state, arc_weights + state, live, rows, depth, LOG, BLOCK)
            entered = _times(arrived, entering, LOG)
            tl.store(trellis + ENTERED * states + state, entered, live)
            tl.store(trellis + STAYED * states + state, stayed, live)
            totals = _plus(totals, _plus(entered, stayed, LOG), LOG)
            start += BLOCK
        total = _total(totals, LOG)
        tl.store(scales + time, total if LOG else tl.log(total))
        tl.debug_barrier()

        start = 0
        while start < states:
            state = start + tl.arange(0, BLOCK)
            live = state < states
            entered = _values(trellis + ENTERED * states + state, live, LOG)
            alpha = _over(
                _plus(entered, _values(trellis + STAYED * states + state, live, LOG), LOG), total, LOG
            )
            if not LOG:
                alpha += tl.load(state_weights + LEAK * states + state, live, 0.0)
            tl.store(sent + state, alpha, live)
            start += BLOCK
        tl.debug_barrier()
        scores += stride
        trellis += TRELLIS_ROWS * states
        time += 1

    totals, start = _nothing(LOG, BLOCK), 0
    while start < states:
        state = start + tl.arange(0, BLOCK)
        live = state < states
        final = _weights(state_weights + FINAL * states + state, live, LOG)
        totals = _plus(totals, _times(_values(sent + state, live, LOG), final, LOG), LOG)
        start += BLOCK
    total = _total(totals, LOG)
    tl.store(scales + length, total if LOG else tl.log(total))


@triton.jit
def _backward(
    scores, stride, length, limit, pdfs, state_weights, neighbours, arc_weights, levels,
    states, rows, depth, sent, trellis, LOG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """What stays in a state waits in the trellis for what the arcs add to it."""
    scores += (length - 1).to(tl.int64) * stride
    onward = trellis + ((length - 1).to(tl.int64) * TRELLIS_ROWS + ONWARD) * states
    start = 0
    while start < states:
        state = start + tl.arange(0, BLOCK)
        live = state < states
        tl.store(sent + state, _nothing(LOG, BLOCK), live)
        tl.store(onward + state, _weights(state_weights + FINAL * states + state, live, LOG), live)
        start += BLOCK
    tl.debug_barrier()

    time = length - 1
    while time >= 0:
        if not LOG:
            _sum_bundles(sent, neighbours, arc_weights, levels, rows, depth, BLOCK)
        totals, leaks, start = _nothing(LOG, BLOCK), _nothing(False, BLOCK), 0
        while start < states:
            state = start + tl.arange(0, BLOCK)
            live = state < states
            beta = _values(onward + state, live, LOG)
            left = _sum_arcs(sent, neighbours + state, arc_weights + state, live, rows, depth, LOG, BLOCK)
            beta = _plus(beta, left, LOG)
            if not LOG:
                leaks += beta * tl.load(state_weights + LEAK * states + state, live, 0.0)
            tl.store(onward + state, beta, live)
            totals = _plus(totals, beta, LOG)
            start += BLOCK
        total = _total(totals, LOG)
        leaked = 0.0 if LOG else tl.sum(leaks, 0)
        tl.debug_barrier()

        start = 0
        while start < states:
            state = start + tl.arange(0, BLOCK)
            live = state < states
            entering = _likelihoods(scores, pdfs + state, live, limit, LOG)
            looping = _likelihoods(scores, pdfs + states + state, live, limit, LOG)
            looping = _times(looping, _weights(state_weights + LOOP * states + state, live, LOG), LOG)
            beta = _over(_values(onward + state, live, LOG) + leaked, total, LOG)
            tl.store(onward + state, beta, live)
            tl.store(sent + state, _times(beta, entering, LOG), live)
            tl.store(onward - TRELLIS_ROWS * states + state, _times(beta, looping, LOG), live & (time > 0))
            start += BLOCK
        tl.debug_barrier()
        scores -= stride
        onward -= TRELLIS_ROWS * states
        time -= 1


@triton.jit
def _sweep(
    scores, stride, length, frames, limit, pdfs, state_weights, neighbours, arc_weights, levels,
    states, rows, depth, sent, trellis, scales, LOG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`depth` is the second dimension of a numerator's `neighbours`, or of the denominator's `levels`."""
    utterance, direction = tl.program_id(0).to(tl.int64), tl.program_id(1)
    table = direction * (depth if LOG else BUNDLE) * rows
    sent += (2 * utterance + direction) * rows
    trellis += utterance * frames * TRELLIS_ROWS * states
    if direction == 0:
        _forward(
            scores, stride, length, limit, pdfs, state_weights, neighbours, arc_weights, levels,
            states, rows, depth, sent, trellis, scales + utterance * (frames + 1), LOG, BLOCK,
        )  # fmt: skip
    else:
        _backward(
            scores, stride, length, limit, pdfs, state_weights, neighbours + table, arc_weights + table,
            levels if LOG else levels + depth, states, rows, depth, sent, trellis, LOG, BLOCK,
        )  # fmt: skip


@_kernel
def forward_backward(
    scores, lengths, frames, stride, limit,
    pdfs, state_weights, neighbours, arc_weights, states, depth, sent, trellis, scales,
    den_pdfs, den_state_weights, den_neighbours, den_arc_weights, den_levels,
    den_states, den_rows, den_height, den_sent, den_trellis, den_scales,
    DENOMINATOR: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is [utterance, direction, numerator or denominator]."""
    utterance = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + utterance).to(tl.int32), frames)
    scores += utterance * frames * stride
    if length > 0:
        if tl.program_id(2) == 0:
            table = utterance * 2 * depth * states
            _sweep(
                scores, stride, length, frames, limit, pdfs + utterance * 2 * states,
                state_weights + utterance * LEAK * states, neighbours + table, arc_weights + table, 0,
                states, states, depth, sent, trellis, scales, True, BLOCK,
            )  # fmt: skip
        elif DENOMINATOR:
            _sweep(
                scores, stride, length, frames, limit, den_pdfs, den_state_weights, den_neighbours,
                den_arc_weights, den_levels, den_states, den_rows, den_height,
                den_sent, den_trellis, den_scales, False, BLOCK,
            )  # fmt: skip


@triton.jit
def _paths_through(trellis, state, states, scale, LOG: tl.constexpr):
    live = state < states
    onward = _values(trellis + ONWARD * states + state, live, LOG)
    entered = _over(_values(trellis + ENTERED * states + state, live, LOG), scale, LOG)
    stayed = _over(_values(trellis + STAYED * states + state, live, LOG), scale, LOG)
    return _times(entered, onward, LOG), _times(stayed, onward, LOG)


@triton.jit
def _add_share(posteriors, pdfs, live, share, LOG: tl.constexpr):
    share = tl.exp(share) if LOG else share
    wanted = live & ~(share < NEGLIGIBLE)  # A NaN is wanted.
    tl.atomic_add(posteriors + tl.load(pdfs, wanted, 0), share, wanted, sem="relaxed")


@triton.jit
def _add_posteriors(
    posteriors, pdfs, states, trellis, scales, is_last, LOG: tl.constexpr, BLOCK: tl.constexpr
):
    """Of one frame. Returns its part of the logarithm of the sum over all paths."""
    log_scale = tl.load(scales)
    scale = log_scale if LOG else tl.exp(log_scale)
    totals, start = _nothing(LOG, BLOCK), 0
    while start < states:
        entered, stayed = _paths_through(trellis, start + tl.arange(0, BLOCK), states, scale, LOG)
        totals = _plus(totals, _plus(entered, stayed, LOG), LOG)
        start += BLOCK
    total, start = _total(totals, LOG), 0
    while start < states:
        state = start + tl.arange(0, BLOCK)
        entered, stayed = _paths_through(trellis, state, states, scale, LOG)
        _add_share(posteriors, pdfs + state, state < states, _over(entered, total, LOG), LOG)
        _add_share(posteriors, pdfs + states + state, state < states, _over(stayed, total, LOG), LOG)
        start += BLOCK
    return log_scale + tl.load(scales + 1, is_last, 0.0)


@_kernel
def add_posteriors(
    posteriors, log_sums, lengths, frames, num_pdfs, pdfs, states, trellis, scales,
    den_pdfs, den_states, den_trellis, den_scales, DENOMINATOR: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each frame of each utterance. The `posteriors` start as zeros."""
    frame = tl.program_id(0).to(tl.int64)
    utterance = frame // frames
    remaining = tl.minimum(tl.load(lengths + utterance), frames) - frame % frames
    log_sum = 0.0
    if remaining > 0:
        posteriors += frame * (2 if DENOMINATOR else 1) * num_pdfs
        log_sum = _add_posteriors(
            posteriors, pdfs + utterance * 2 * states, states, trellis + frame * TRELLIS_ROWS * states,
            scales + frame + utterance, remaining == 1, True, BLOCK,
        )  # fmt: skip
        if DENOMINATOR:
            log_sum -= _add_posteriors(
                posteriors + num_pdfs, den_pdfs, den_states, den_trellis + frame * TRELLIS_ROWS * den_states,
                den_scales + frame + utterance, remaining == 1, False, BLOCK,
            )  # fmt: skip
    tl.store(log_sums + frame, log_sum)


@_kernel
def chain_gradient(
    gradient, upstream, logits, posteriors, lengths, frames, num_pdfs,
    limit, l2_regularize, xent_regularize, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program for each frame of each utterance. The tensors' rows have two halves of `num_pdfs`."""
    frame = tl.program_id(0).to(tl.int64)
    spoken = frame % frames < tl.load(lengths + frame // frames)
    gradient += frame * 2 * num_pdfs
    logits += frame * 2 * num_pdfs
    posteriors += frame * 2 * num_pdfs

    totals, start = _nothing(True, BLOCK), 0
    while start < num_pdfs:
        pdf = start + tl.arange(0, BLOCK)
        live = (pdf < num_pdfs) & spoken
        xent = tl.load(logits + num_pdfs + pdf, live, 0.0).to(tl.float32)
        totals = _plus(totals, tl.where(live, xent, IMPOSSIBLE), True)
        start += BLOCK
    total, factor, start = _total(totals, True), tl.load(upstream), 0
    while start < num_pdfs:
        pdf = start + tl.arange(0, BLOCK)
        live = (pdf < num_pdfs) & spoken
        said, rivals = tl.load(posteriors + pdf, live, 0.0), tl.load(posteriors + num_pdfs + pdf, live, 0.0)
        chain = tl.load(logits + pdf, live, 0.0).to(tl.float32)
        chain = tl.where(tl.abs(chain) > limit, 0.0, said - rivals) - l2_regularize * chain
        xent = tl.load(logits + num_pdfs + pdf, live, 0.0).to(tl.float32)
        xent = xent_regularize * (said - tl.exp(tl.where(live, xent - total, IMPOSSIBLE)))
        tl.store(gradient + pdf, factor * chain, pdf < num_pdfs)
        tl.store(gradient + num_pdfs + pdf, factor * xent, pdf < num_pdfs)
        start += BLOCK


@triton.jit
def _label(labels, place, width):
    return tl.load(labels + place, (place >= 0) & (place < width), 0)


@_kernel
def ctc_graphs(labels, width, pdfs, state_weights, neighbours, arc_weights, BLOCK: tl.constexpr):
    """The grid is [utterance, block of states]. State 2k + 1 is label k, and those around it are blanks."""
    utterance, states = tl.program_id(0).to(tl.int64), 2 * width + 1
    state = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, is_label = state < states, state % 2 == 1
    labels += utterance * width
    # The state's own label, or that before its blank, and the two around that one.
    place = (state + 1) // 2
    earlier, own = _label(labels, place - 2, width), _label(labels, place - 1, width)
    later = _label(labels, place, width)
    used = (own > 0) | (state == 0)

    pdfs += utterance * 2 * states + state
    tl.store(pdfs, tl.where(is_label, own, 0), live)
    tl.store(pdfs + states, tl.where(is_label, own, 0), live)
    state_weights += utterance * LEAK * states + state
    tl.store(state_weights + INITIAL * states, tl.where(state == 0, 1.0, 0.0), live)
    tl.store(state_weights + FINAL * states, tl.where(used & (later == 0), 1.0, 0.0), live)
    tl.store(state_weights + LOOP * states, tl.where(used, 1.0, 0.0), live)
    neighbours += utterance * 4 * states + state
    arc_weights += utterance * 4 * states + state
    _store_arc(neighbours, arc_weights, 0, state - 1, own > 0, live)
    _store_arc(neighbours, arc_weights, states, state - 2, is_label & (earlier > 0) & (own != earlier), live)
    _store_arc(neighbours, arc_weights, 2 * states, state + 1, tl.where(is_label, own, later) > 0, live)
    _store_arc(neighbours, arc_weights, 3 * states, state + 2, is_label & (later > 0) & (own != later), live)


@triton.jit
def _store_arc(neighbours, arc_weights, offset, neighbour, exists, live):
    tl.store(neighbours + offset, tl.where(exists, neighbour, 0), live)
    tl.store(arc_weights + offset, tl.where(exists, 1.0, 0.0), live)
