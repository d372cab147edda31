"""How a set is cut up for the network. It depends on the utterances' lengths and on nothing else.

An utterance's output can differ in its last bits with the company that it has in a minibatch. Slots and
shards therefore take whole minibatches as they are, and the hypotheses are the same for any number of them.
"""

from orchestrator.base.tensors import Array
from orchestrator.egs.pieces import in_length_order

_MINIBATCH_FRAMES = 1500
# About a minute of speech: an hour fills 60 slots, and a file of posteriors is small in memory.
_MINIBATCHES_PER_BUNDLE = 4


def minibatches(frames: Array) -> list[Array]:
    """Places in `frames`, of utterances of like length."""
    return in_length_order(frames, max(1, _MINIBATCH_FRAMES * len(frames) // max(int(frames.sum()), 1)))


def bundles(frames: Array) -> list[list[Array]]:
    """The minibatches of each forward job. They are dealt in turn, so each gets short and long utterances."""
    whole = minibatches(frames)
    count = -(-len(whole) // _MINIBATCHES_PER_BUNDLE)
    return [whole[first::count] for first in range(count)]
