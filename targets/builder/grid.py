"""Where a running kernel is in its grid."""

from collections.abc import Iterator

from quiree.targets.builder.control import loop
from quiree.targets.builder.emit import INDEX, emit, ir_type
from quiree.targets.builder.values import Index, Value


def _query(name: str, dimension: str) -> Value:
    return Value([emit(name, result=ir_type(INDEX), dimension=dimension)], INDEX)


def workgroup(axis: int = 0) -> Value:
    return _query("hal.interface.workgroup.id", f"{axis} : index")


def workgroups(axis: int = 0) -> Value:
    return _query("hal.interface.workgroup.count", f"{axis} : index")


def thread() -> Value:
    """This GPU thread's number within its workgroup."""
    return _query("gpu.thread_id", "#gpu.dim<x>")


def barrier() -> None:
    """Waits for the workgroup's other threads and their writes. All of them must reach it."""
    emit("gpu.barrier")


def share_bounds(items: Index) -> tuple[Value, Value]:
    """The start and stop of this workgroup's contiguous part of `items`."""
    group, groups = workgroup(), workgroups()
    return group * items // groups, (group + 1) * items // groups


def share(items: Index) -> Iterator[Value]:
    """Loops over this workgroup's contiguous part of `items`."""
    return loop(*share_bounds(items))
