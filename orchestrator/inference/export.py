"""Making an export."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from orchestrator.base.console import warn
from orchestrator.base.files import PARTIAL_SUFFIX, require_unused
from orchestrator.errors import KorchError
from orchestrator.inference.alignment.aligner import Aligner
from orchestrator.inference.alignment.trained import Sounds, SoundsFile
from orchestrator.inference.model import AnyPath, find_model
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

    def learn_sounds() -> Sounds | None:
        """An export can do without them."""
        configs = {"mfcc_config": mfcc_config, "fbank_config": fbank_config}
        try:
            return Aligner(experiment, best=best, trust_code=trust_code, **configs).learn_sounds()
        except KorchError as error:
            warn(f"the export will align a lone clip less exactly: {error}")
            return None

    target = Path(directory).resolve()
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    partial.mkdir(parents=True)
    try:
        if sherpa_onnx:
            write_for_sherpa(model, Path(experiment), partial / SHERPA_FOLDER)
        model.write(partial)
        if onnx:
            write_onnx(model.network, partial / "model.onnx")
        if model.search.kind != "hmm" and (sounds := SoundsFile(model).get(learn_sounds)):
            SoundsFile(replace(model, network=partial / EXPORTED_NETWORK)).write(sounds)
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
