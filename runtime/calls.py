"""Calls an entry: checks its arguments, and turns them into the steps of a plan."""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
from iree import runtime as rt

from quiree.runtime import arguments, queues, trees
from quiree.runtime.arrays import DeviceArray, PackedWeight
from quiree.runtime.devices import Host
from quiree.runtime.dtypes import I32
from quiree.runtime.errors import ArgumentError, BundleError
from quiree.runtime.functions import Executable, Function, Slot
from quiree.runtime.guards import GUARDS
from quiree.runtime.manifest import Build, Guard, Packer, Parameter, Signature
from quiree.runtime.plans import Plan, Prepared
from quiree.runtime.trees import Tensor


class Program:
    """Runs one function, in its buckets, on leaves that have been checked."""

    def __init__(self, executable: Executable, build: Build, name: str, signature: Signature) -> None:
        self.device, self.signature, self.layout = executable.device, signature, build.layout
        self.is_rows: list[bool] = []
        # The leaves that the function may write, whether or not it returns them.
        self.donated: list[int] = []
        self.leaves: list[Slot] = []
        self.names: list[str] = []
        # For each input of the function, its first leaf, and what packs three leaves into it.
        self.sources: list[tuple[int, Program | None]] = []
        inputs: list[Tensor] = []
        for parameter, leaf_name, part in signature.parts():
            packer = next((packer for packer in build.packers if packer.weight == part), None)
            named = list(trees.named_leaves(trees.stand_in(part), leaf_name))
            if packer:
                self.sources.append((len(self.leaves), packing_program(executable, build, packer)))
                inputs.append(packer.packed)
            for full_name, tensor in named:
                if not packer:
                    self.sources.append((len(self.leaves), None))
                    inputs.append(tensor)
                self.donated += [len(self.leaves)] if parameter.donated and not packer else []
                self.leaves.append(Slot(tensor))
                self.names.append(full_name)
                self.is_rows.append(parameter.rows)
        self.results = list(map(Slot, trees.tensors(signature.result)))
        self.functions = [
            Function(
                executable,
                symbol,
                [
                    t.with_rows(bucket) if self.is_rows[at] else t
                    for t, (at, _) in zip(inputs, self.sources, strict=True)
                ],
                [
                    slot.tensor.with_rows(bucket) if bucket and at not in signature.aliases else slot.tensor
                    for at, slot in enumerate(self.results)
                ],
            )
            for symbol, bucket in zip(signature.symbols(name), signature.buckets or (0,), strict=True)
        ]

    def run(self, plan: Plan, leaves: list[Any], rows: int, outs: Sequence[Any] | None) -> list[Any]:
        """Returns the result's leaves. `rows` counts only where there are buckets."""
        buckets, aliases = self.signature.buckets, self.signature.aliases
        for leaf in self.donated:
            leaves[leaf] = self._donated(plan, leaves[leaf], self.leaves[leaf])
        inputs = [
            leaves[at] if packer is None else packer.pack(plan, leaves, at) for at, packer in self.sources
        ]
        function = self.functions[min(bisect.bisect_left(buckets, rows), len(self.functions) - 1)]
        results = []
        for index, slot in enumerate(function.outputs):
            if index in aliases:
                results.append(leaves[aliases[index]])
            elif outs is not None:
                results.append(outs[index])
            elif buckets:
                capacity = slot.nbytes if rows <= slot.shape[0] else slot.nbytes // slot.shape[0] * rows
                results.append(DeviceArray.leased(self.device, (rows, *slot.shape[1:]), slot.dtype, capacity))
            else:
                results.append(DeviceArray.leased(self.device, slot.shape, slot.dtype, slot.nbytes))
        plan.held += inputs, results
        if not buckets or rows <= buckets[-1]:
            self._invoke(plan, function, inputs, results, 0, rows)
            return results
        for index, (at, _) in enumerate(self.sources):  # What every part reads is uploaded once.
            if not self.is_rows[at]:
                inputs[index] = self._input(plan, function, function.inputs[index], inputs[index])
        for start in range(0, rows, buckets[-1]):
            count = min(rows - start, buckets[-1])
            self._invoke(
                plan, self.functions[bisect.bisect_left(buckets, count)], inputs, results, start, count
            )
        return results

    def pack(self, plan: Plan, leaves: list[Any], at: int) -> DeviceArray:
        """As a packing program, the packed form of the weight whose leaves start `at`."""
        weight = leaves[at]
        packed: DeviceArray = (
            weight.data if type(weight) is PackedWeight else self.run(plan, leaves[at : at + 3], 0, None)[0]
        )
        return packed

    def _donated(self, plan: Plan, value: Any, slot: Slot) -> DeviceArray:
        """A host array is not changed: its copy on the device is."""
        if isinstance(value, DeviceArray):
            return value
        array = DeviceArray.leased(self.device, slot.shape, slot.dtype, slot.nbytes)
        plan.do(array.fill_from, value)
        return array

    def _invoke(
        self, plan: Plan, function: Function, inputs: list[Any], results: list[Any], start: int, rows: int
    ) -> None:
        """One call of the VMFB, on `rows` rows from `start`."""
        space, bucketed = plan.workspace(function), bool(self.signature.buckets)
        refs = rt.VmVariantList(len(inputs) + len(results) + 4)
        for value, slot, (at, _) in zip(inputs, function.inputs, self.sources, strict=True):
            if self.is_rows[at]:
                value = self._input(plan, function, slot, value, start, rows)
            elif type(value) is not DeviceArray:
                value = self._input(plan, function, slot, value)
            refs.push_ref(value.view(slot.shape))
        if bucketed:
            refs.push_ref(space.row_count(rows))
        copies = []
        for index, (value, slot) in enumerate(zip(results, function.outputs, strict=True)):
            if index in self.signature.aliases:
                continue
            if type(value) is not DeviceArray:
                value = value[start : start + rows] if bucketed else value
                storage = self._borrowed(plan, function, slot, value)
            else:
                storage = None if start or value.capacity < slot.nbytes else value
            if storage is None:
                storage = space.staging(slot)
                copies.append((storage, value, slot))
            refs.push_ref(storage.buffer)
        refs.push_ref(space.transients)
        function.add_fences(refs)
        plan.invoke(function, refs, space.results)
        for staged, value, slot in copies:
            if type(value) is not DeviceArray:
                plan.do(staged.read_into, value)
            else:
                row_bytes = slot.nbytes // slot.shape[0]
                plan.do(self.device.copy, staged.buffer, 0, value.buffer, start * row_bytes, rows * row_bytes)

    def _input(
        self, plan: Plan, function: Function, slot: Slot, value: Any, start: int = 0, rows: int = 0
    ) -> DeviceArray:
        """A device array that is large enough for `slot`, and begins with the value's rows from `start`."""
        if type(value) is DeviceArray:
            if not start and value.capacity >= slot.nbytes:
                return value
            staged, row_bytes = plan.workspace(function).staging(slot), slot.nbytes // slot.shape[0]
            plan.do(self.device.copy, value.buffer, start * row_bytes, staged.buffer, 0, rows * row_bytes)
            return staged
        if rows and rows != len(value):
            value = value[start : start + rows]
        if borrowed := self._borrowed(plan, function, slot, value):
            return borrowed
        staged = plan.workspace(function).staging(slot)
        plan.do(staged.fill_from, value)
        return staged

    def _borrowed(self, plan: Plan, function: Function, slot: Slot, value: Any) -> DeviceArray | None:
        """Over a host array's own memory, where the function can use that."""
        if slot.nbytes < plan.least_borrowed_bytes or value.shape != slot.shape:
            return None
        buffer = self.device.borrow(value, function.alignment) if isinstance(self.device, Host) else None
        if buffer is None:
            return None
        plan.held.append(buffer)
        return DeviceArray(self.device, slot.shape, slot.dtype, slot.nbytes, buffer)


def packing_program(executable: Executable, build: Build, packer: Packer) -> Program:
    parameters = tuple(Parameter(f"leaf{at}", tensor) for at, tensor in enumerate(packer.weight.items))
    return Program(executable, build, packer.symbol, Signature(parameters, packer.packed))


def _host_view(value: Any) -> Any:
    """The memory of an array that other host arrays may overlap, or None."""
    return value.shared if type(value) is DeviceArray else value if type(value) is np.ndarray else None


def _overlap(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if type(first) is DeviceArray and type(second) is DeviceArray:
        one, other = first.span, second.span
        return bool(one and other and one.start < other.stop and other.start < one.stop)
    views = _host_view(first), _host_view(second)
    return views[0] is not None and views[1] is not None and np.shares_memory(*views)


def _same_array(first: Any, second: Any) -> bool:
    """Each argument from another library becomes a device array of its own."""
    if type(first) is not DeviceArray or type(second) is not DeviceArray:
        return False
    return first is second or (first.span is not None and first.span == second.span)


class EntryPoint:
    """An entry of a loaded module. Call it with its arguments, and optionally `out=` for the result."""

    def __init__(self, name: str, program: Program, bound: Sequence[Any] = ()) -> None:
        self.name, self.signature, self._program, self._bound = name, program.signature, program, tuple(bound)
        self._parameters = [(parameter.tree, parameter.name) for parameter in self.signature.parameters]
        self._names = [name for _, name in self._parameters[: len(self._parameters) - len(bound)]]
        self._donated = program.donated
        for guard in self.signature.guards:
            if guard.check not in GUARDS:
                raise BundleError(
                    f"{name} needs the guard {guard.check!r}, which this quiree lacks; upgrade it"
                )

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        plan, device = Plan(), self._program.device
        try:
            if not device.is_queued:
                return self._plan(plan, positional, named, out)
            with device.together() as batch:
                try:
                    return self._plan(plan, positional, named, out)
                finally:
                    batch.flush()  # Another thread's call may use the workspace next.
        finally:
            plan.release()

    def prepare(self, /, *positional: Any, out: Any = None, **named: Any) -> Prepared:
        """Checks the arguments and sets all memory aside now, so that running the result does neither."""
        prepared = Prepared(self._program.device)
        prepared.result = self._plan(prepared, positional, named, out)
        prepared.finish()
        return prepared

    def add_to(self, prepared: Prepared, *positional: Any, out: Any) -> None:
        """Unguarded, for arrays that the runtime fills. On the CPU, calls in a row are one submission."""
        self._plan(prepared, positional, {}, out, guarded=False)

    def _plan(
        self, plan: Plan, positional: tuple[Any, ...], named: dict[str, Any], out: Any, guarded: bool = True
    ) -> Any:
        program = self._program
        try:
            if named or len(positional) != len(self._names):
                positional = arguments.in_order(self._names, positional, named)
            leaves: list[Any] = []
            for (tree, name), value in zip(self._parameters, positional + self._bound, strict=True):
                arguments.flatten(tree, value, name, leaves)
            rows = self._accept(leaves)
            if self._donated and rows and rows > self.signature.buckets[-1]:
                limit = self.signature.buckets[-1]
                raise ArgumentError(
                    f"got {rows} tokens; an entry with donated arguments takes at most its bucket of {limit}"
                )
            outs = None if out is None else self._accept_out(out, leaves, rows)
            if guarded and (self._donated or outs):
                self._check_writes(plan, leaves, outs or [])
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
        for guard in self.signature.guards if guarded else ():
            plan.do(self._run_guard, guard, [leaves[at] for at in guard.leaves])
        results = program.run(plan, leaves, rows, outs)
        if out is not None:
            return out
        return (
            results[0]
            if type(self.signature.result) is Tensor
            else trees.unflatten(self.signature.result, results)
        )

    def _accept(self, leaves: list[Any]) -> int:
        """Converts and checks each leaf in place, and returns the number of rows."""
        program, rows = self._program, 0
        for at, slot in enumerate(program.leaves):
            value, is_rows = leaves[at], program.is_rows[at]
            kind = type(value)
            if kind is PackedWeight:
                if value.layout != program.layout or value.data.device is not program.device:
                    name = program.names[at].rpartition(".")[0]
                    raise ArgumentError(
                        f"{name} was put for another target or variant; put it with this module"
                    )
                continue
            usual = kind is np.ndarray or (kind is DeviceArray and value.device is program.device)
            if usual and value.dtype == slot.dtype:
                shape = value.shape
                if not is_rows:
                    if shape == slot.shape:
                        continue
                elif shape and shape[1:] == slot.shape[1:] and 0 < shape[0] == (rows or shape[0]):
                    rows = shape[0]
                    continue
            wanted = (rows or "tokens") if is_rows else None
            leaves[at] = arguments.accept(value, program.names[at], slot.tensor, wanted, program.device)
            rows = leaves[at].shape[0] if is_rows else rows
        return rows

    def _accept_out(self, out: Any, leaves: list[Any], rows: int) -> list[Any]:
        program, found = self._program, list[Any]()
        arguments.flatten(self.signature.result, out, "out", found)
        for index, slot in enumerate(program.results):
            value, name = found[index], "out" if len(found) == 1 else f"leaf {index} of out"
            donor = self.signature.aliases.get(index)
            wanted = rows if rows and donor is None else None
            shape = slot.shape if wanted is None else (wanted, *slot.shape[1:])
            kind = type(value)
            usual = kind is np.ndarray or (kind is DeviceArray and value.device is program.device)
            if not (usual and value.shape == shape and value.dtype == slot.dtype):
                value = found[index] = arguments.accept(value, name, slot.tensor, wanted, program.device)
            if donor is not None and not _same_array(value, leaves[donor]):
                raise ArgumentError(
                    f"{name} must be {program.names[donor]}, put on the device and updated in place"
                )
            if isinstance(value, np.ndarray) and not value.flags.writeable:
                raise ArgumentError(f"{name} is read-only; expected an array that can be written")
        return found

    def _check_writes(self, plan: Plan, leaves: list[Any], outs: list[Any]) -> None:
        """A kernel assumes that what it writes is nothing else that it was given."""
        given = leaves + [None if at in self.signature.aliases else value for at, value in enumerate(outs)]
        written = [at for at in self._donated if type(leaves[at]) is DeviceArray]
        written += [at for at in range(len(leaves), len(given)) if given[at] is not None]
        identities = list(map(id, given))
        for at in written:
            is_private = type(given[at]) is DeviceArray and given[at].span is None
            if not is_private or identities.count(identities[at]) > 1:
                self._check_alone(given, at)
            if type(given[at]) is DeviceArray and given[at].dtype == I32:
                plan.do(setattr, given[at], "known", None)

    def _check_alone(self, given: list[Any], at: int) -> None:
        for other, value in enumerate(given):
            if other != at and _overlap(given[at], value):
                names = self._program.names + ["out"] * len(given)
                raise ArgumentError(
                    f"{names[at]} is written by the call, so it can't share memory with {names[other]}"
                )

    def _run_guard(self, guard: Guard, values: list[Any]) -> None:
        """Indices that a device computed are not read back. The kernels bound those."""
        arrays: list[Any] = [value.known if type(value) is DeviceArray else value for value in values]
        for array in arrays:
            if array is None:
                return
            if self._program.device.is_queued:
                queues.settle(array)
        try:
            GUARDS[guard.check](*arrays, **guard.limits)
        except ArgumentError as error:
            raise ArgumentError(f"{self.name}: {error}") from None
