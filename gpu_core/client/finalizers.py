"""Sets an object's finalizers or annotations, even where its spec would not survive a trip through JSON.

The server compares a claim's opaque parameters byte for byte, and applying any patch reformats
them. So for a claim whose creator did not send compact, sorted JSON, every patch is refused as a
change to the immutable spec. Only a protobuf update carries the bytes back as they are.
"""

from collections.abc import Mapping, Sequence

from gpu_core.client.client import Client
from gpu_core.client.decoding import decode
from gpu_core.client.envelope_pb2 import Envelope
from gpu_core.client.errors import RefusedError
from gpu_core.client.resources import Resource, T

_PROTOBUF = "application/vnd.kubernetes.protobuf"
_MAGIC = b"k8s\0"
_INVALID = 422


def with_finalizers(
    encoded: bytes,
    version: str,
    finalizers: Sequence[str],
    annotations: Mapping[str, str] | None = None,
) -> bytes:
    envelope = Envelope.FromString(encoded.removeprefix(_MAGIC))
    metadata = envelope.object.metadata
    metadata.resource_version = version
    metadata.finalizers[:] = finalizers
    metadata.annotations.update(annotations or {})
    return _MAGIC + envelope.SerializeToString()


async def set_finalizers(
    client: Client,
    resource: Resource[T],
    item: T,
    finalizers: Sequence[str],
    annotations: Mapping[str, str] | None = None,
) -> T:
    """Raises ConflictError if the object has changed since `item` was read. It adds the annotations."""
    version, path = item.metadata.resource_version, resource.path(item.key)
    try:
        metadata: dict[str, object] = {"resourceVersion": version, "finalizers": list(finalizers)}
        metadata |= {"annotations": annotations} if annotations else {}
        return await client.patch(resource, item.key, {"metadata": metadata})
    except RefusedError as error:
        if error.status != _INVALID or "immutable" not in str(error):
            raise
    stored = await client.transport.request("GET", path, accept=_PROTOBUF)
    answer = await client.write(
        "PUT", path, with_finalizers(stored, version, finalizers, annotations), _PROTOBUF
    )
    return decode(resource.model, answer)
