import io
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import SAMPLES, needs_samples
from trainer.data import records
from trainer.data.record_set import RecordSet
from trainer.errors import CorruptDataError, InputError

features = st.dictionaries(
    st.text(max_size=8),
    st.one_of(
        st.lists(st.binary(max_size=300), max_size=3),
        st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=4),
        st.lists(st.floats(width=32, allow_nan=False), min_size=1, max_size=4),
    ),
    max_size=4,
)


def read(data):
    return list(records.read_records(io.BytesIO(data), "a.tfrecord"))


@given(st.lists(features, max_size=4))
def test_examples_survive_a_round_trip(examples):
    data = b"".join(records.frame(records.encode_example(example)) for example in examples)
    assert [records.parse_example(payload) for payload in read(data)] == examples


@given(features, st.text(max_size=200), st.lists(st.binary(max_size=300), min_size=1, max_size=3))
def test_one_feature_is_found_among_any_others(others, name, values):
    decoy = records.encode_example({name: b"decoy"})
    payload = records.encode_example({"": decoy, "\uffff": decoy} | others | {name: values})
    assert records.first_bytes(payload, name) == values[0]


def test_any_flipped_byte_or_cut_is_noticed():
    record = records.frame(records.encode_example({"label": 3, "name": "daisy"}))
    for position in range(len(record)):
        flipped = bytearray(record)
        flipped[position] ^= 0x04
        for damaged in (bytes(flipped), record + record[: position or 1]):
            with pytest.raises(CorruptDataError, match=r"a\.tfrecord is damaged"):
                read(damaged)


@given(st.binary(max_size=40))
def test_other_bytes_parse_or_raise_value_error(data):
    try:
        assert isinstance(records.parse_example(data), dict)
    except ValueError as error:
        assert not isinstance(error, struct.error)


@needs_samples
def test_reads_what_tensorflow_wrote():
    payloads = read((SAMPLES / "tfrecords/tfx-cifar10/cifar10_test.tfrecord").read_bytes())
    examples = [records.parse_example(payload) for payload in payloads]
    assert len(examples) == 128
    assert all(example["image"][0].startswith(b"\x89PNG") for example in examples)
    assert {example["label"][0] for example in examples} == set(range(10))


def test_a_record_set_reads_across_files_at_random(tmp_path):
    for name, numbers in {"a.tfrecord": range(3), "b.tfrecord": [], "c.tfrecord-00001": range(3, 7)}.items():
        rows = (records.frame(records.encode_example({"n": n, "raw": b"x\0"})) for n in numbers)
        (tmp_path / name).write_bytes(b"".join(rows))
    with RecordSet(str(tmp_path)) as found:
        columns = found.columns([6, 0, 3, 2])
        assert len(found) == 7
    assert columns["n"].tolist() == [[6], [0], [3], [2]]
    assert columns["raw"][0, 0] == b"x\0"
    with pytest.raises(InputError, match="no folder of TFRecord files"):
        RecordSet(str(tmp_path), "missing")
