from gpu_core.client.finalizers import with_finalizers


def field(number, *contents):
    """One field of a protobuf message, for numbers below 16 and lengths below 128."""
    content = b"".join(contents)
    return bytes([number << 3 | 2, len(content)]) + content


def test_all_but_the_version_and_the_finalizers_is_carried_back_byte_for_byte():
    kind, name = field(1, field(2, b"ResourceClaim")), field(1, b"claim")
    spec = field(2, b'{"z": 1,  "a": "\xff"}')
    metadata = field(1, name, field(6, b"7"), field(14, b"old"))
    edited = with_finalizers(b"k8s\0" + kind + field(2, metadata, spec), "8", ["a", "b"])
    wanted = field(1, field(6, b"8"), field(14, b"a"), field(14, b"b"), name)
    assert edited == b"k8s\0" + field(2, wanted, spec) + kind
