"""The Snakefile, `conf/` and `recipes/` that come with korch."""

from pathlib import Path

PARTS = ("Snakefile", "conf", "recipes")


def template_root() -> Path:
    """Inside the package when it was installed from a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "template" if (package / "template").is_dir() else package.parent


def find(relative: Path) -> Path:
    """The working directory's own copy of a file, or else the one that came with korch."""
    return relative if relative.exists() else template_root() / relative
