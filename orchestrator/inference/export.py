"""A directory that transcribes without the experiment."""

import os
import shutil
from pathlib import Path

from orchestrator.base.files import PARTIAL_SUFFIX
from orchestrator.errors import KorchError
from orchestrator.inference.model import AnyPath, find_model
from orchestrator.inference.onnx_file import write_onnx


def export_model(
    experiment: AnyPath,
    directory: AnyPath,
    *,
    onnx: bool = False,
    best: bool = False,
    mfcc_config: AnyPath | None = None,
    fbank_config: AnyPath | None = None,
    trust_code: bool = False,
    graph: AnyPath | None = None,
) -> None:
    """`directory` must be new or empty, and is filled whole or not at all. See `Transcriber` for the rest."""
    model = find_model(Path(experiment), best, mfcc_config, fbank_config, graph)
    if onnx:
        model.require_trust(trust_code)
    target = Path(directory).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise KorchError(f"{directory} already exists. Give a new directory, or remove that one.")
    partial = target.with_name(f".{target.name}.{os.urandom(4).hex()}{PARTIAL_SUFFIX}")
    partial.mkdir(parents=True)
    try:
        model.write(partial)
        if onnx:
            write_onnx(model.network, partial / "model.onnx")
        partial.replace(target)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
