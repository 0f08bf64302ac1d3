"""Which waiting pods are looked at again."""

from controller.scheduling.queue import PendingQueue


def line_of_three(reason):
    woken = []
    room = PendingQueue(woken.append)
    for age, key in enumerate("abc"):
        room.wait_for_room(key, (age,), "line", reason, sociable=False)
    return room, woken


def test_a_line_follows_its_head_when_a_lasting_reason_goes():
    room, woken = line_of_three("NoGpuNodes")
    room.room_appeared()
    assert woken == ["a"]
    for age, key in enumerate("abc"):
        room.wait_for_room(key, (age,), "line", "NodeResources", sociable=False)
    assert woken == ["a", "b", "c"]
    assert room.reasons() == {"NodeResources": 3}


def test_a_line_follows_its_head_when_waiting_can_no_longer_help():
    room, woken = line_of_three("NoRoom")
    room.wait_for_room("a", (0,), "line", "NoGpuNodes", sociable=False)
    assert woken == ["b", "c"]


def test_a_line_is_left_alone_while_its_head_only_lacks_room():
    room, woken = line_of_three("NoRoom")
    for reason in ("NoRoom", "Fragmented", "NodeResources"):
        room.wait_for_room("a", (0,), "line", reason, sociable=False)
    assert woken == []
