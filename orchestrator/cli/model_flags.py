"""The flags that `korch transcribe` and `korch export` share."""

import argparse
from pathlib import Path
from typing import Any


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--best", action="store_true", help="take the checkpoint with the best dev WER")
    parser.add_argument("--graph", type=Path, metavar="DIR", help="for a chain model: where HCLG.fst is")
    for kind in ("mfcc", "fbank"):
        purpose = "for a model that was trained on a feats.scp: the Kaldi config that made it"
        parser.add_argument(f"--{kind}-config", type=Path, metavar="FILE", help=purpose)
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="import the Python module that the model names, if it names one",
    )


def model_flags(given: argparse.Namespace) -> dict[str, Any]:
    return {
        name: getattr(given, name) for name in ("best", "mfcc_config", "fbank_config", "trust_code", "graph")
    }
