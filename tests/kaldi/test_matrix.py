import io
import pickle
import struct
import subprocess
import sys
from contextlib import suppress

import kaldi_native_io
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.kaldi.location import MatrixLocation
from orchestrator.kaldi.matrix import (
    MatrixError,
    compress_matrix,
    decode_into,
    decode_matrix,
    encode_matrix,
    select_part,
    write_entry,
)
from tests.kaldi.archives import read_matrices

MATRIX = np.random.default_rng(0).normal(size=(9, 2)).astype(np.float32)
FORMS = ["float", "double", "text", "kSpeechFeature", "kTwoByteAuto", "kOneByteAuto"]


def write_natively(path, form):
    if form.startswith("k"):
        with kaldi_native_io.CompressedMatrixWriter(f"ark:{path}") as writer:
            writer.write("a", MATRIX, getattr(kaldi_native_io.CompressionMethod, form))
    elif form == "double":
        with kaldi_native_io.DoubleMatrixWriter(f"ark:{path}") as writer:
            writer.write("a", MATRIX.astype(np.float64))
    else:
        with kaldi_native_io.FloatMatrixWriter(f"ark{',t' * (form == 'text')}:{path}") as writer:
            writer.write("a", MATRIX)
    return path


def read_natively(path):
    with kaldi_native_io.SequentialFloatMatrixReader(f"ark:{path}") as reader:
        return {key: matrix.copy() for key, matrix in reader}


@pytest.mark.parametrize("form", FORMS)
def test_reads_what_a_second_implementation_reads(tmp_path, form):
    path = write_natively(tmp_path / "a.ark", form)
    [(key, matrix)] = read_matrices(path)
    np.testing.assert_allclose(matrix, read_natively(path)[key], atol=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_a_part_is_normalised_on_its_way_into_a_wider_array(tmp_path, form):
    path = write_natively(tmp_path / "a.ark", form)
    out, mean, scale = np.zeros((3, 2), np.float32), np.float32([5]), np.float32([0.5])
    decode_into(out[:, :1], path.read_bytes()[2:], "2:4,1:1", mean, scale)
    np.testing.assert_allclose(out[:, 0], (read_natively(path)["a"][2:5, 1] - 5) / 2, atol=1e-6)
    assert not out[:, 1].any()


@given(
    seed=st.integers(0, 99),
    rows=st.integers(0, 40) | st.just(600),
    columns=st.sampled_from([1, 13, 256, 257]),
    centre=st.sampled_from([0, -16, 1e4]),
    outlier=st.sampled_from([0, -40, 1e3]),
)
def test_compression_rounds_to_half_a_step(tmp_path_factory, seed, rows, columns, centre, outlier):
    random = np.random.default_rng(seed)
    matrix = random.normal(centre, random.uniform(0.01, 20, columns), (rows, columns)).astype(np.float32)
    matrix[:1, 0] += outlier
    path = tmp_path_factory.getbasetemp() / "compressed.ark"
    path.write_bytes(b"a " + compress_matrix(matrix))
    [(_, ours)], theirs = read_matrices(path), read_natively(path)["a"]
    rounding = 1e-6 * abs(matrix).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=rounding)
    assert len(ours) == rows
    if rows:
        step = np.ptp(matrix, 0) / 255 + np.ptp(matrix) / 64_000
        assert (abs(ours - matrix) <= step / 2 + rounding).all()


@pytest.mark.parametrize("column", [7.3, [*range(8), np.nan], [*range(8), np.inf]])
def test_a_matrix_with_a_constant_or_unusable_column_stays_exact(column):
    matrix = np.column_stack([MATRIX, np.full(9, column, np.float32)])
    np.testing.assert_array_equal(decode_matrix(compress_matrix(matrix)), matrix)


def test_a_second_implementation_reads_what_is_written(tmp_path):
    with (tmp_path / "a.ark").open("wb") as stream:
        assert write_entry(stream, "é", encode_matrix(MATRIX)) == 3
        write_entry(stream, "empty", encode_matrix(MATRIX[:0]))
    found = read_natively(tmp_path / "a.ark")
    np.testing.assert_array_equal(found["é"], MATRIX)
    assert found["empty"].shape == (0, 0)


@pytest.mark.parametrize("form", FORMS)
def test_a_cut_at_any_byte_is_found(tmp_path, form):
    path = write_natively(tmp_path / "a.ark", form)
    content = path.read_bytes().removesuffix(b"\n")
    for size in range(1, len(content)):
        path.write_bytes(content[:size])
        with pytest.raises(MatrixError):
            list(read_matrices(path))


def test_a_pickle_is_never_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return io.open, (str(tmp_path / "loaded"), "w")

    (tmp_path / "a.ark").write_bytes(b"a PKL" + pickle.dumps(Marker()))
    with pytest.raises(MatrixError, match="pickle"):
        list(read_matrices(tmp_path / "a.ark"))
    assert not (tmp_path / "loaded").exists()


def test_a_huge_size_in_a_header_allocates_nothing(tmp_path):
    (tmp_path / "a.ark").write_bytes(b"a \0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1))
    with pytest.raises(MatrixError, match="ends inside"):
        list(read_matrices(tmp_path / "a.ark"))


def test_reads_with_assertions_off(tmp_path):
    write_natively(tmp_path / "a.ark", "kSpeechFeature")
    script = (
        "from orchestrator.kaldi.matrix import *; stream = open('a.ark', 'rb'); stream.seek(2); "
        "print(decode_matrix(read_encoded(stream)).shape)"
    )
    assert subprocess.check_output([sys.executable, "-O", "-c", script], cwd=tmp_path) == b"(9, 2)\n"


@given(start=st.sampled_from([b"", b"[", b"\0BFM ", b"\0BCM ", b"\0BCM3 ", b"\0BFV "]), rest=st.binary())
def test_any_bytes_give_matrices_or_a_message(tmp_path_factory, start, rest):
    path = tmp_path_factory.getbasetemp() / "any.ark"
    path.write_bytes(b"a " + start + rest)
    with suppress(MatrixError):
        assert all(matrix.ndim == 2 for _, matrix in read_matrices(path))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a b:c/f.ark:12", ("a b:c/f.ark", 12, "")),
        ("run[1]/f.mat", ("run[1]/f.mat", 0, "")),
        ("f.ark:7[0:4,1:1]", ("f.ark", 7, "0:4,1:1")),
    ],
)
def test_locations(text, expected):
    assert MatrixLocation.parse(text) == MatrixLocation.parse(str(MatrixLocation(*expected))) == expected


def test_ranges_include_both_ends_and_may_overshoot_a_little():
    np.testing.assert_array_equal(select_part(MATRIX, "2:4,1:1"), MATRIX[2:5, 1:])
    np.testing.assert_array_equal(select_part(MATRIX, "7:10"), MATRIX[7:])
    for part in ("7:20", "9:9", ":,0:2"):
        with pytest.raises(MatrixError, match="outside the matrix"):
            select_part(MATRIX, part)
