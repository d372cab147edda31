import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save

from orchestrator.base.files import atomic_writer, read_record, write_record
from orchestrator.base.records import append_record, drop_torn_line, read_records
from orchestrator.base.tensors import read_tensors, write_tensors
from orchestrator.errors import DamagedFileError, KorchError

TENSORS = {"matrix": np.arange(12, dtype=np.float32).reshape(3, 4).T, "empty": np.zeros((0, 3), np.int32)}


def test_tensors_come_back_as_they_were_written(tmp_path):
    checksum = write_tensors(tmp_path / "a", 1, TENSORS, {"units": ["é"]})
    stored = read_tensors(tmp_path / "a", 1)
    assert (stored.fields, stored.checksum) == ({"units": ["é"]}, checksum)
    np.testing.assert_equal(stored.tensors, TENSORS)


def test_a_tensor_file_is_byte_for_byte_what_safetensors_writes(tmp_path):
    tensors = {f"é {code}": np.arange(3).astype(code) for code in "?bBhHiIlLefd"} | {"one": np.array(1.5)}
    tensors |= {name: np.ascontiguousarray(tensor) for name, tensor in TENSORS.items()}
    write_tensors(tmp_path / "a", 1, tensors, {"units": ["é"]})
    with safe_open(tmp_path / "a", "numpy") as stored:
        assert (tmp_path / "a").read_bytes() == save(tensors, stored.metadata())


def test_every_cut_of_a_tensor_file_is_named(tmp_path):
    write_tensors(tmp_path / "whole", 1, TENSORS, {"steps": 7})
    content = (tmp_path / "whole").read_bytes()
    for size in range(len(content)):
        (tmp_path / "cut").write_bytes(content[:size])
        with pytest.raises(DamagedFileError, match="cut is damaged"):
            read_tensors(tmp_path / "cut", 1)


@given(st.data())
def test_a_flipped_bit_is_never_misread(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "flipped"
    write_tensors(path, 1, TENSORS, {"steps": 7}, durable=False)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    path.write_bytes(content)
    try:
        stored = read_tensors(path, 1)
    except KorchError:
        return
    assert stored.fields == {"steps": 7}
    np.testing.assert_equal(stored.tensors, TENSORS)


def test_a_newer_format_asks_for_an_upgrade_and_is_not_taken_for_damage(tmp_path):
    write_tensors(tmp_path / "tensors", 2, TENSORS, {})
    write_record(tmp_path / "record", 2, {})
    for read, name in ((read_tensors, "tensors"), (read_record, "record")):
        with pytest.raises(KorchError, match=r"format version 2.*Upgrade korch") as caught:
            read(tmp_path / name, 1)
        assert not isinstance(caught.value, DamagedFileError)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_writer(tmp_path / "a") as stream:
        stream.write(b"new")
        raise KeyboardInterrupt
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("tail", [b'{"job": 2, "fo', b"\0" * 100_000], ids=["cut", "zeroed"])
def test_a_torn_record_spoils_no_other(tmp_path, tail):
    path = tmp_path / "jobs.jsonl"
    append_record(path, {"job": 1})
    path.write_bytes(path.read_bytes() + tail)
    drop_torn_line(path)
    append_record(path, {"job": 3, "file": "caf\udce9", "wer": float("inf")})
    assert [record["job"] for record in read_records(path)] == [1, 3]
    assert len(path.read_text().splitlines()) == 2
