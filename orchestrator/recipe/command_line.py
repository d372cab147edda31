"""Snakemake's command line: what its options mean, and the slips that it would pass over in silence."""

import codecs
import difflib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from orchestrator.base.console import warn
from orchestrator.corpus.formats import parts_of
from orchestrator.errors import KorchError
from orchestrator.experiment.paths import Experiment, lender_of
from orchestrator.options import option_fields
from orchestrator.recipe.config_file import names_in_file, read_config

_SECTION = "korch"
_SETS = {"train", "dev", "test"}
_PATHS = {name for name, field in option_fields().items() if "Path" in str(field.annotation)}
# What korch reads in a folder that an option names.
_IN_FOLDERS = {
    **dict.fromkeys(_SETS, ("text", "wav.scp", "utt2spk", "segments", "feats.scp", "cmvn.scp")),
    "init_model": ("final.safetensors", "final.mdl"),
    "egs_dir": ("stamps/egs.all.done",),
    "ali": ("final.mdl", "num_jobs"),
    "graph": ("HCLG.fst",),
    "lang": ("words.txt", "phones.txt"),
    "online_ivector_dir": ("ivector_online.scp",),
}


def check_arguments(arguments: Sequence[str], resources: Iterable[str]) -> None:
    if sum(word.partition("=")[0] in ("--config", "-C") for word in arguments) > 1:
        raise KorchError("--config is given twice, and Snakemake keeps only the last. Put all after one.")
    names = {name.lower(): name for name in resources}
    if "gpu" not in names.values() and (near := difflib.get_close_matches("gpu", names, 1, 0.8)):
        raise KorchError(f"--resources {names[near[0]]}=N does not limit the GPUs. Write gpu=N.")


def check_typed(arguments: Sequence[str], typed: Mapping[str, Any]) -> None:
    """`typed` is what Snakemake has made of the `name=value` words among the `arguments`."""
    texts = defaultdict(list)
    for name, equals, text in (word.partition("=") for word in arguments):
        if equals and name in typed:
            texts[name].append(text)
    for name in _SETS & texts.keys():
        if len(own := list(dict.fromkeys(filter(None, texts[name])))) > 1:
            warn(f"of the values for {name}, only the last counts. For all, write {name}={','.join(own)}.")
    for name in _PATHS & texts.keys():
        text, value = texts[name][-1], typed[name]
        # An experiment that was begun under the number goes on.
        if isinstance(value, int | float) and str(value) != text and not os.path.exists(str(value)):
            raise KorchError(f"Snakemake reads {name}={text} as {value}. Write {name}=./{text}.")


def korch_options(config: Mapping[str, Any], typed: Collection[str], code: str) -> dict[str, Any]:
    """All but the user's own keys: those that their `code` reads, and a file's keys beside `korch:`."""

    def is_read(key: str) -> bool:
        name = re.escape(str(key))
        looked_up = rf"""config(\[|\.get\()\s*["']?{name}\b(?!["']\]\s*=[^=])"""
        return bool(re.search(rf"""{looked_up}|["']{name}["'] (not )?in config|dpath=["']{name}\b""", code))

    section = config.get(_SECTION, {})
    if not isinstance(section, Mapping):
        raise KorchError(f"{_SECTION}: holds korch's options. Write each on a line below it, as name: value.")
    names = [name for name in config if _SECTION not in config or name in typed]
    known, others = option_fields(), (_SECTION, "pathvars")
    flat = {name: config[name] for name in names if name in known or not (name in others or is_read(name))}
    return {**section, **flat}


def paths_read(values: Mapping[str, Any]) -> Iterator[tuple[Path, Sequence[str]]]:
    """The paths that the options name, whether they exist or not, and what may be read inside each."""
    for name in _PATHS - {"exp"}:
        for given in filter(None, value if isinstance(value := values.get(name), list) else [value]):
            for path in parts_of(Path(str(given))):
                yield lender_of(path) if name == "egs_dir" else path, _IN_FOLDERS.get(name, ())


def experiment_of(configfiles: Iterable[Path], typed: Mapping[str, Any]) -> dict[str, str]:
    """An experiment's own `config.yaml` means that experiment, wherever it has been moved or copied to."""
    owners = [(Experiment(Path(path).parent), Path(path)) for path in configfiles]
    roots = [owner.root for owner, path in owners if owner.config == path and owner.stamps.is_dir()]
    return {"exp": os.path.relpath(roots[-1])} if roots and "exp" not in typed else {}


def files_of_options(configfiles: Iterable[Path], typed: Mapping[str, Any]) -> dict[str, Path]:
    """Where each option was read, so that an error can name the file."""
    paths = [Path(os.path.relpath(path)) for path in configfiles]
    return {name: path for path in paths for name in names_in_file(path) if name not in typed}


def as_in_a_run(configfile: str | None, typed: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, Path]]:
    """The options that a run would get from `--configfile` and `--config`, and `files_of_options`."""
    values = {name: _value_of(text) for name, text in typed.items()}
    if not configfile:
        return values, {}
    path = Path(configfile)
    stored = korch_options(read_config(path), (), "")
    if path.read_bytes().startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        warn(f"{path} is in UTF-16, which Snakemake cannot read. Save it as UTF-8 before a run.")
    return stored | values | experiment_of([path], typed), files_of_options([path], typed)


def _value_of(text: str) -> Any:
    """`name=` unsets an option, and `name=[a,b]` is a list."""
    if text.startswith("["):
        with suppress(yaml.YAMLError):
            return yaml.load(text, yaml.BaseLoader)
    return text or None
