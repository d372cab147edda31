"""Imports the user's class, and turns what its code raises into a short error."""

import importlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from torch import nn

from orchestrator.errors import KorchError
from orchestrator.networks.user.source import find_source, source_digest
from orchestrator.runtime.device import naming_faults
from orchestrator.slots.worker import DeviceBusyError, DeviceLostError, OutOfMemoryError


def load_class(model: str) -> tuple[type[nn.Module], str]:
    """The class, and the digest of its source as this process has imported it."""
    return _load(model, *find_source(model))


@cache
def _load(model: str, root: Path, path: Path) -> tuple[type[nn.Module], str]:
    name, _, attribute = model.partition(":")
    digest = source_digest(model)
    sys.path.insert(0, str(root))
    try:
        with blaming(model, "importing it"):
            module = importlib.import_module(name)
    finally:
        # Its later imports are still found, but its neighbours hide no installed package from korch.
        sys.path.remove(str(root))
        sys.path.append(str(root))
    if not (module.__file__ and path.samefile(module.__file__)):
        raise KorchError(f"model={model}: the name {name} is taken by {module.__file__}. Rename {path}.")
    found = getattr(module, attribute, None)
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == name]
        raise KorchError(
            f"model={model}: {path} has no torch.nn.Module called {attribute}. "
            f"It defines: {', '.join(own) or 'nothing'}."
        )
    return found, digest


@contextmanager
def blaming(model: str, doing: str) -> Iterator[None]:
    try:
        with naming_faults():
            yield
    except (KorchError, MemoryError, DeviceBusyError, DeviceLostError, OutOfMemoryError):
        raise
    except (Exception, SystemExit) as error:
        root, path = find_source(model)
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if Path(each.filename) == path or _is_users(Path(each.filename), root)]
        place = f"{own[-1].filename}:{own[-1].lineno}" if own else path
        raise KorchError(
            f"{place}: model={model} failed while korch was {doing}: {type(error).__name__}: {error}"
        ) from error


def _is_users(path: Path, root: Path) -> bool:
    foreign = {"site-packages", "orchestrator"}
    return path.is_relative_to(root) and foreign.isdisjoint(path.relative_to(root).parts)
