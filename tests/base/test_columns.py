from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.base import columns
from orchestrator.base.tensors import open_tensors, write_tensors
from orchestrator.errors import DamagedFileError

TENSORS = {
    "wide": np.arange(150, dtype=np.float32).reshape(50, 3),
    "bytes": np.arange(50, dtype=np.uint8),
    "long": np.arange(50) ** 5,
    "hollow": np.zeros((50, 0), np.float32),
}
rows = st.integers(0, 49)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("columns") / "tensors"
    write_tensors(path, 1, TENSORS, {"units": ["é"]})
    return path


@given(
    st.sampled_from([1, 40, 1000]), st.lists(rows).map(sorted), st.lists(st.tuples(rows, rows).map(sorted))
)
def test_a_column_gives_what_its_array_would(path, block, chosen, spans):
    with mock.patch.multiple(columns, BLOCK_BYTES=block, _NEAR_BYTES=block // 2):
        opened, fields = open_tensors(path, 1)
        assert fields == {"units": ["é"]} and opened.keys() == TENSORS.keys()
        for name, array in TENSORS.items():
            column, joined = opened[name], [row for span in spans for row in range(*span)]
            for found, expected in (
                (column.whole(), array),
                (np.concatenate(list(column.blocks())), array),
                (column[-1], array[-1]),
                (column.take(np.array(chosen, int)), array[chosen]),
                (column.spans(*np.array(spans, int).reshape(-1, 2).T), array[joined]),
            ):
                np.testing.assert_array_equal(found, expected, strict=True)


def test_damage_is_named_before_and_after_the_file_is_opened(path, tmp_path, monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_BYTES", 8)
    content, copy = path.read_bytes(), tmp_path / "copy"
    copy.write_bytes(content[:-1] + b"?")
    with pytest.raises(DamagedFileError, match="checksum"):
        open_tensors(copy, 1)
    copy.write_bytes(content)
    column = open_tensors(copy, 1)[0]["bytes"]
    with pytest.raises(IndexError):
        column[50]
    copy.write_bytes(content[:-1])
    with pytest.raises(DamagedFileError, match="copy is damaged"):
        column[49]
