"""`model=package.module:Class`: where the source is, and what it says. Nothing here runs it."""

import ast
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import xxhash

from orchestrator.errors import InputError, KorchError
from orchestrator.registry import NETWORKS, USER_MODULE

_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def is_user_module(model: str) -> bool:
    return bool(_NAME.fullmatch(model)) and NETWORKS.entry(model) == USER_MODULE


def meant_module(model: str) -> str | None:
    """The name for `my/net.py:Net` or `my.net.Net`."""
    module, _, name = model.rpartition(":" if ":" in model else ".")
    if is_user_module(model) and not (module.endswith(".py") and os.path.isfile(module)):
        return None
    meant = f"{module.removeprefix('./').removesuffix('.py').replace('/', '.')}:{name}"
    return meant if is_user_module(meant) and name != "py" else None


def check_defined(model: str) -> None:
    """Refuses a class that the source never names, which a worker would find only after the features."""
    path, name = find_source(model)[1], model.partition(":")[2]
    tree = _parse(path)
    # The last three can make any name.
    if not re.search(rf"\b({name}|__getattr__|globals)\b|import \*", ast.unparse(tree)):
        classes = [node.name for node in tree.body if isinstance(node, ast.ClassDef)]
        raise KorchError(f"model={model}: {path} has no {name}. Its classes: {', '.join(classes) or 'none'}.")


def find_source(model: str) -> tuple[Path, Path]:
    """The folder that it is imported from, and its file. The working directory comes first."""
    module = model.partition(":")[0]
    top = module.partition(".")[0]
    if top in sys.stdlib_module_names:
        raise KorchError(f"model={model}: {top} is the name of one of Python's own modules. Rename yours.")
    importlib.invalidate_caches()
    for spec in (importlib.machinery.PathFinder.find_spec(top, [os.getcwd()]), _installed(top)):
        for place in (spec.submodule_search_locations or [spec.origin or ""]) if spec else []:
            if path := _file_of(Path(place).parent, module):
                return Path(place).parent, path
    raise KorchError(
        f"model={model}: there is no {module.replace('.', '/')}.py in {os.getcwd()}, and no such module "
        "is installed. Run from the folder that holds it, or add that folder to PYTHONPATH."
    )


def source_digest(model: str) -> str:
    """Of the module's code, and of the user's own that it imports. Comments and layout do not count."""
    root, _ = find_source(model)
    module = model.partition(":")[0]
    installed = root.name in ("site-packages", "dist-packages")
    code: dict[str, str] = {}
    waiting = list(_with_packages(module))
    for name in waiting:
        top = name.partition(".")[0]
        foreign = top != module.partition(".")[0] and (installed or top == "orchestrator")
        if name in code or foreign or not (path := _file_of(root, name)):
            continue
        tree = _parse(path)
        code[name] = ast.unparse(tree)
        package = name if path.name == "__init__.py" else name.rpartition(".")[0]
        waiting += [each for found in _imports(tree, package) for each in _with_packages(found)]
    return xxhash.xxh3_128_hexdigest(repr(sorted(code.items())).encode())


def _installed(top: str) -> importlib.machinery.ModuleSpec | None:
    try:
        return importlib.util.find_spec(top)
    except ValueError:
        return None


def _file_of(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


def _with_packages(module: str) -> Iterator[str]:
    parts = module.split(".")
    return (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError) as error:
        problem = getattr(error, "msg", error)
        raise InputError(path, getattr(error, "lineno", None), f"{problem}. Correct the code.") from None


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Any name that may be a module's."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (start, node.module, alias.name))) for alias in node.names)
