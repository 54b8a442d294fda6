"""TFRecord framing and tf.train.Example, without TensorFlow or protobuf."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import google_crc32c

from trainer.errors import CorruptDataError

HEADER_BYTES = 12
FRAME_BYTES = HEADER_BYTES + 4
MAX_RECORD_BYTES = 1 << 30

_BYTES_LIST, _FLOAT_LIST, _INT64_LIST = 1, 2, 3
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

Value = bytes | str | int | float


def frame(payload: bytes) -> bytes:
    length = struct.pack("<Q", len(payload))
    return b"".join((length, _checksum(length), payload, _checksum(payload)))


def unframe(record: bytes, location: str, offset: int) -> bytes:
    """The payload of one whole record, with both checksums verified."""
    payload = record[HEADER_BYTES:-4]
    if payload_length(record, location, offset) != len(payload) or _checksum(payload) != record[-4:]:
        raise _corrupt(location, offset)
    return payload


def payload_length(header: bytes, location: str, offset: int) -> int:
    length = int.from_bytes(header[:8], "little")
    if _checksum(header[:8]) != header[8:HEADER_BYTES] or length > MAX_RECORD_BYTES:
        raise _corrupt(location, offset)
    return length


def read_records(stream: BinaryIO, location: str) -> Iterator[bytes]:
    offset = 0
    while header := stream.read(HEADER_BYTES):
        record = header + stream.read(payload_length(header, location, offset) + 4)
        yield unframe(record, location, offset)
        offset += len(record)


def encode_example(features: Mapping[str, Value | Sequence[Value]]) -> bytes:
    entries = (
        _delimited(1, _delimited(1, name.encode()) + _delimited(2, _encode_feature(value)))
        for name, value in sorted(features.items())
    )
    return _delimited(1, b"".join(entries))


def parse_example(payload: bytes) -> dict[str, list[Any]]:
    """Each feature as a list of bytes, ints or floats. Raises ValueError for anything but an Example."""
    features = {}
    try:
        for body in _field(memoryview(payload), 1):
            for entry in _field(body, 1):
                parts = dict(_fields(entry))
                features[str(parts.get(1, b""), "utf-8")] = _parse_feature(parts.get(2, b""))
    except (IndexError, TypeError, struct.error) as error:
        raise ValueError("not a tf.train.Example") from error
    return features


def first_bytes(payload: bytes, name: str) -> bytes:
    """The first value of one bytes feature. Passing over the others is many times quicker than parsing them."""
    key = _delimited(1, name.encode())
    data = memoryview(payload)
    position = _span(data, 0)[0]
    while position < len(data):
        entry, position = _span(data, position)
        if payload.startswith(key, entry):
            start = entry + len(key)
            for _ in range(3):  # the feature, its list, the list's first item
                start, end = _span(data, start)
            return payload[start:end]
    raise KeyError(name)


def _span(data: memoryview, position: int) -> tuple[int, int]:
    """Where the content of the length-delimited field at this position starts and ends."""
    length, start = _read_varint(data, position + 1)
    return start, start + length


def _corrupt(location: str, offset: int) -> CorruptDataError:
    return CorruptDataError(
        f"{location} is damaged: the record at byte {offset:,} is cut short or fails its checksum. "
        "Restore the file; or, if Shardline wrote it, delete it and prepare the data again."
    )


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _encode_feature(value: Value | Sequence[Value]) -> bytes:
    values: list[Any] = [value] if isinstance(value, bytes | str | int | float) else list(value)
    if not values or isinstance(values[0], bytes | str):
        items = (item.encode(errors="backslashreplace") if isinstance(item, str) else item for item in values)
        return _delimited(_BYTES_LIST, b"".join(_delimited(1, item) for item in items))
    if any(isinstance(item, float) for item in values):
        return _delimited(_FLOAT_LIST, _delimited(1, struct.pack(f"<{len(values)}f", *values)))
    return _delimited(_INT64_LIST, _delimited(1, b"".join(_varint(item % 2**64) for item in values)))


def _parse_feature(feature: memoryview) -> list[Any]:
    values: list[Any] = []
    for kind, body in _fields(feature):
        for item in _field(body, 1):
            if kind == _BYTES_LIST:
                values.append(item.tobytes())
            elif kind == _FLOAT_LIST:
                values.extend(struct.unpack(f"<{len(item) // 4}f", item))
            else:
                numbers = [item] if isinstance(item, int) else _packed_varints(item)
                values.extend(number - 2**64 if number >= 2**63 else number for number in numbers)
    return values


def _delimited(number: int, body: bytes) -> bytes:
    return bytes([number << 3 | _DELIMITED]) + _varint(len(body)) + body


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _read_varint(data: memoryview, position: int) -> tuple[int, int]:
    number = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise IndexError("a varint of over ten bytes")


def _packed_varints(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        number, position = _read_varint(data, position)
        yield number


def _field(message: memoryview, wanted: int) -> Iterator[Any]:
    return (value for number, value in _fields(message) if number == wanted)


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(message):
        tag, position = _read_varint(message, position)
        wire_type = tag & 7
        if wire_type == _VARINT:
            number, position = _read_varint(message, position)
            yield tag >> 3, number
            continue
        if wire_type == _DELIMITED:
            length, position = _read_varint(message, position)
        elif wire_type in (_FIXED32, _FIXED64):
            length = 4 if wire_type == _FIXED32 else 8
        else:
            raise IndexError("an unknown wire type")
        if position + length > len(message):
            raise IndexError("a field that runs past the end")
        yield tag >> 3, message[position : position + length]
        position += length
