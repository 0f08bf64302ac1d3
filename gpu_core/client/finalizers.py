"""Sets an object's finalizers, even where its spec would not survive a trip through JSON.

The server compares a claim's opaque parameters byte for byte, and applying any patch reformats
them. So for a claim whose creator did not send compact, sorted JSON, every patch is refused as a
change to the immutable spec. Only a protobuf update carries the bytes back as they are.
"""

from collections.abc import Callable, Iterator, Sequence

from gpu_core.client.client import Client
from gpu_core.client.decoding import decode
from gpu_core.client.errors import RefusedError
from gpu_core.client.resources import Resource, T

_PROTOBUF = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"
_INVALID = 422
# Field numbers: the envelope's object, its metadata, and two fields of that.
_OBJECT, _METADATA, _RESOURCE_VERSION, _FINALIZERS = 2, 1, 6, 14
_VARINT, _BYTES = 0, 2


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while True:
        value |= (data[position] & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if data[position - 1] < 0x80:
            return value, position


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | _BYTES) + _varint(len(content)) + content


def _fields(message: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Each field's number, content and whole encoding. These messages use two wire types only."""
    position = 0
    while (start := position) < len(message):
        tag, position = _read_varint(message, position)
        length, body = _read_varint(message, position)
        position = body + (0 if tag & 7 == _VARINT else length)
        yield tag >> 3, message[body:position], message[start:position]


def _edited(message: bytes, number: int, edit: Callable[[bytes], bytes]) -> bytes:
    return b"".join(
        _field(n, edit(content)) if n == number else whole for n, content, whole in _fields(message)
    )


def with_finalizers(encoded: bytes, version: str, finalizers: Sequence[str]) -> bytes:
    def in_metadata(metadata: bytes) -> bytes:
        kept = (
            whole
            for number, _, whole in _fields(metadata)
            if number not in (_RESOURCE_VERSION, _FINALIZERS)
        )
        added = (_field(_FINALIZERS, name.encode()) for name in finalizers)
        return b"".join([*kept, _field(_RESOURCE_VERSION, version.encode()), *added])

    envelope = encoded.removeprefix(_MAGIC)
    return _MAGIC + _edited(envelope, _OBJECT, lambda item: _edited(item, _METADATA, in_metadata))


async def set_finalizers(
    client: Client, resource: Resource[T], item: T, finalizers: Sequence[str]
) -> T:
    """Raises ConflictError if the object has changed since `item` was read."""
    version, path = item.metadata.resource_version, resource.path(item.key)
    try:
        metadata = {"resourceVersion": version, "finalizers": list(finalizers)}
        return await client.patch(resource, item.key, {"metadata": metadata})
    except RefusedError as error:
        if error.status != _INVALID or "immutable" not in str(error):
            raise
    stored = await client.transport.request("GET", path, accept=_PROTOBUF)
    answer = await client.write(
        "PUT", path, with_finalizers(stored, version, finalizers), _PROTOBUF
    )
    return decode(resource.model, answer)
