"""Stands in for a CUDA graph on the CPU: it keeps operators, their numbers and addresses, and no Python."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from orchestrator.runtime.graphs import Graphs


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self._overwritten = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator == torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("a capture cannot read a value back")
        kwargs = kwargs or {}
        for place, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[place] if place < len(args) else kwargs.get(argument.name)
                tensors = [each for each in tree_leaves(given) if each is not None]
                self._overwritten += [(each, each.clone()) for each in tensors]
        self.kernels.append((operator, args, kwargs, operator(*args, **kwargs)))
        return self.kernels[-1][-1]

    @torch.no_grad()
    def undo(self):
        for tensor, before in reversed(self._overwritten):
            if tensor.shape == before.shape:
                tensor.copy_(before)
        self._overwritten = []

    @torch.no_grad()
    def replay(self):
        renewed = {}
        for operator, args, kwargs, results in self.kernels:
            args, kwargs = tree_map_only(torch.Tensor, lambda old: renewed.get(id(old), old), (args, kwargs))
            pairs = zip(tree_leaves(results), tree_leaves(operator(*args, **kwargs)), strict=True)
            renewed.update((id(old), new) for old, new in pairs)


def capture(launch, pool=None):
    """Like a real capture, it leaves every tensor as it was."""
    recording = Recording()
    try:
        with recording:
            launch()
    finally:
        recording.undo()
    return recording.replay


def replace_graphs(monkeypatch):
    """Gives a list that grows with each replay."""
    replays = []

    def counted(_, launch):
        replay = capture(launch)
        return lambda: replays.append(replay())

    monkeypatch.setattr(Graphs, "capture", counted)
    monkeypatch.setattr(Graphs, "time", lambda _, launch: launch())
    return replays
