"""The steps of a call, which a checked call takes at once, and a prepared one keeps."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from quiree.runtime.devices import Device
from quiree.runtime.functions import Function, Workspace
from quiree.runtime.recordings import Recording


class Plan:
    """Takes the steps of a call, and holds the memory that they use. This one runs each at once."""

    __slots__ = ("held", "workspaces")

    # Below this size, a copy is quicker than having IREE use a host array's own memory.
    least_borrowed_bytes = 128 << 10

    do: Callable[..., Any] = operator.call

    def __init__(self) -> None:
        self.workspaces: dict[Function, Workspace] = {}
        self.held: list[Any] = []

    def invoke(self, function: Function, arguments: Any, results: Any) -> None:
        function.invoke(arguments, results)

    def workspace(self, function: Function) -> Workspace:
        space = self.workspaces.get(function)
        if space is None:
            try:
                space = function.idle_workspaces.pop()
            except IndexError:
                space = Workspace(function)
            self.workspaces[function] = space
        return space

    def release(self) -> None:
        for function, space in self.workspaces.items():
            if function.has_large_arrays:
                space.drop_large_staging()
            function.idle_workspaces.append(space)


class Prepared(Plan):
    """A call whose arguments were checked once. Each run reads their present contents into `result`."""

    __slots__ = ("_queued_on", "_recording", "_steps", "result")

    least_borrowed_bytes = 0

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.result: Any = None
        self._queued_on = device if device.is_queued else None
        self._steps: list[Callable[[], Any]] = []
        self._recording: Recording | None = None

    def do(self, step: Callable[..., Any], *operands: Any) -> None:
        self.finish()
        self._steps.append(functools.partial(step, *operands))

    def invoke(self, function: Function, arguments: Any, results: Any) -> None:
        """All must be functions of one executable."""
        if function.has_recorder:
            self._recording = self._recording or Recording(function.executable)
            self._recording.add(function, arguments)
        else:
            function.executable.start_workers()
            self.do(function.invoke, arguments, results)

    def finish(self) -> None:
        """Follows the last step."""
        if self._recording:
            self._steps.append(self._recording.finish())
            self._recording = None

    def __call__(self) -> Any:
        if self._queued_on is None:
            for step in self._steps:
                step()
        else:
            with self._queued_on.together():
                for step in self._steps:
                    step()
        return self.result
