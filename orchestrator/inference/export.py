"""Making an export."""

import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from orchestrator.base.console import warn
from orchestrator.base.files import PARTIAL_SUFFIX, require_unused
from orchestrator.base.tensors import Array
from orchestrator.errors import KorchError
from orchestrator.inference.alignment.aligner import Aligner
from orchestrator.inference.alignment.trained import SoundsFile
from orchestrator.inference.model import AnyPath, Model, find_model
from orchestrator.inference.onnx_file import write_onnx
from orchestrator.inference.sherpa import SHERPA_FOLDER, write_for_sherpa
from orchestrator.recipe.init_model import EXPORTED_NETWORK


def export_model(
    experiment: AnyPath,
    directory: AnyPath,
    *,
    onnx: bool = False,
    sherpa_onnx: bool = False,
    best: bool = False,
    mfcc_config: AnyPath | None = None,
    fbank_config: AnyPath | None = None,
    trust_code: bool = False,
    graph: AnyPath | None = None,
) -> None:
    """`directory` must be new or empty, and is filled whole or not at all. See `Transcriber` for the rest."""
    model = find_model(Path(experiment), best, mfcc_config, fbank_config, graph)
    if onnx or sherpa_onnx:
        model.require_trust(trust_code)
    require_unused(Path(directory))

    def open_aligner() -> Aligner:
        configs = {"mfcc_config": mfcc_config, "fbank_config": fbank_config}
        return Aligner(experiment, best=best, trust_code=trust_code, **configs)

    target = Path(directory).resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    partial.mkdir(parents=True)
    try:
        if sherpa_onnx:
            write_for_sherpa(model, Path(experiment), partial / SHERPA_FOLDER)
        model.write(partial)
        if onnx:
            write_onnx(model.network, partial / "model.onnx")
        if (sums := _trained_sums(model, open_aligner)) is not None:
            SoundsFile(replace(model, network=partial / EXPORTED_NETWORK)).write(sums)
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _trained_sums(model: Model, open_aligner: Callable[[], Aligner]) -> Array | None:
    """An export can do without them."""
    try:
        if (sums := SoundsFile(model).read()) is not None or not (model.training_data and model.features):
            return sums
        return None if model.search.kind == "hmm" else open_aligner().trained_sums
    except KorchError as error:
        warn(f"the export will align a lone clip less exactly: {error}")
        return None
