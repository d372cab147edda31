"""`korch init DIR`"""

import argparse
import shlex
import shutil
from pathlib import Path

from orchestrator.base.console import say
from orchestrator.recipe.template import PARTS, template_root


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "korch init", description="Make a working directory. Files that it already has are kept."
    )
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args(arguments).directory
    kept = 0
    for source in _template_files():
        target = directory / source.relative_to(template_root())
        if target.exists():
            kept += 1
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
    if kept:
        say(f"kept {kept} files that {directory} already had")
    print(f"Now run: cd {shlex.quote(str(directory))} && snakemake --cores all")
    return 0


def _template_files() -> list[Path]:
    roots = [template_root() / part for part in PARTS]
    paths = [path for root in roots for path in (root, *root.rglob("*"))]
    return [path for path in paths if path.is_file() and path.parent.name != "__pycache__"]
