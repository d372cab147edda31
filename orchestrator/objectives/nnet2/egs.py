"""Egs from Kaldi's alignments: a pdf for each frame."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from orchestrator.base.files import atomic_writer
from orchestrator.base.tensors import Array, read_tensors, write_tensors
from orchestrator.egs.index import FORMAT_VERSION, write_index
from orchestrator.errors import InputError
from orchestrator.features.store import FeatureSet
from orchestrator.kaldi.alignments import alignment_files, read_alignments
from orchestrator.kaldi.stream import BINARY_MARK
from orchestrator.kaldi.transitions import TransitionModel, read_transition_model

TRANSITIONS = "transitions.mdl"
_PDFS = "pdfs.safetensors"


def write_aligned_egs(directory: Path, sets: Mapping[str, FeatureSet], ali: Path, lang: Path) -> list[Path]:
    """Also the transition model, with the probabilities that these alignments show."""
    model = read_transition_model(ali / "final.mdl")
    pdfs, counts = _read_pdfs(ali, model)
    units = [str(pdf) for pdf in range(model.num_pdfs)]
    written = [
        path
        for name, features in sets.items()
        for path in _write(directory, name, features, pdfs, units, ali)
    ]

    with atomic_writer(directory / TRANSITIONS) as stream:
        stream.write(BINARY_MARK + model.reestimated(counts).encode())
    silent = np.ones(model.num_pdfs, bool)
    silent[model.ids.pdf[1:][~np.isin(model.ids.phone[1:], read_silence_phones(lang))]] = False
    write_tensors(directory / _PDFS, FORMAT_VERSION, {"silent": silent}, {})
    return [*written, directory / TRANSITIONS, directory / _PDFS]


def read_silent_pdfs(directory: Path) -> Array:
    """For each pdf, whether only silence phones have it."""
    return read_tensors(directory / _PDFS, FORMAT_VERSION).tensors["silent"]


def read_silence_phones(lang: Path) -> list[int]:
    path = lang / "phones/silence.csl"
    listing = path.read_bytes().strip() if path.is_file() else b""
    if not re.fullmatch(rb"[0-9]{1,9}(:[0-9]{1,9})*", listing):
        raise InputError(
            path, None, "it should list phones, as 1:2:3. Give a lang that prepare_lang.sh made."
        )
    return [int(phone) for phone in listing.split(b":")]


def _read_pdfs(ali: Path, model: TransitionModel) -> tuple[dict[str, Array], Array]:
    pdf_of = model.ids.pdf.astype(np.min_scalar_type(model.num_pdfs))
    pdfs, counts = {}, np.zeros(model.num_ids + 1, np.int64)
    for path in alignment_files(ali):
        for utterance, ids in read_alignments(path):
            if utterance in pdfs:
                raise InputError(
                    path, None, f"{utterance} is aligned a second time. Remove what is left over."
                )
            if not model.allows(ids):
                problem = f"the alignment of {utterance} is no path through the HMMs of {ali / 'final.mdl'}"
                raise InputError(path, None, f"{problem}. Give the model that made the alignments.")
            np.add.at(counts, ids, 1)
            pdfs[utterance] = pdf_of[ids]
    return pdfs, counts


def _write(
    directory: Path, name: str, features: FeatureSet, pdfs: Mapping[str, Array], units: list[str], ali: Path
) -> list[Path]:
    def labels_or_fault(row: int) -> Array | str:
        labels = pdfs.get(features.ids[row], np.zeros(0))
        if not len(labels):
            return "it has no alignment"
        if len(labels) != features.frames[row]:
            return f"its alignment has {len(labels)} frames, and its features have {features.frames[row]}"
        return labels

    advice = f"Check that {ali} holds alignments of this data, at the same frame rate."
    return write_index(directory, name, features, labels_or_fault, units, advice)
