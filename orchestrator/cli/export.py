"""`korch export EXP OUT`"""

import argparse
import shlex
from pathlib import Path

from orchestrator.cli.flags import add_model_flags, model_flags


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "korch export", description="Write a directory that transcribes without the experiment."
    )
    parser.add_argument("exp", type=Path, help="a finished experiment")
    parser.add_argument("out", type=Path, help="a new directory")
    parser.add_argument("--onnx", action="store_true", help="also write the network as model.onnx")
    parser.add_argument(
        "--sherpa-onnx", action="store_true", help="also write a folder that sherpa-onnx runs, with no Python"
    )
    add_model_flags(parser)
    given = parser.parse_args(arguments)
    # Imported late, so that --help needs no torch.
    from orchestrator.inference import export_model
    from orchestrator.inference.model import find_model
    from orchestrator.inference.sherpa import SHERPA_FOLDER, sherpa_flags

    export_model(given.exp, given.out, onnx=given.onnx, sherpa_onnx=given.sherpa_onnx, **model_flags(given))
    model = find_model(given.out, False, None, None)
    if code := model.code():
        print(f"The export holds no code. Pass the source of {code} on with it.")
    print(f"Now run: korch transcribe {'--trust-code ' * bool(code)}{shlex.quote(str(given.out))} AUDIO...")
    if given.sherpa_onnx:
        flags = sherpa_flags(given.out / SHERPA_FOLDER, model.search.max_active)
        print(f"Or, with no Python: sherpa-onnx-offline {shlex.join(flags)} AUDIO.wav...")
    return 0
