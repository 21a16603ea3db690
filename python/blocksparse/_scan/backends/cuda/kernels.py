"""Runs one program on a GPU: gives tensors to the buffers of its plan, and makes the launches."""

import json
from typing import Any

import torch
from torch import Tensor

from ...._native import scan_devices
from ...compiled import Program
from ...errors import Declined, Fault
from ...run.engine import Launch
from ...run.wiring import Ports
from ..products import contract
from ..timeline import Stretch, Timeline, budget, ports_of, with_memory
from .driver import Module, gpu_of

STAGES = ("before", "early", "late", "after")

_FAULTS = {1: "an index is out of range", 2: "an integer is divided by zero"}
# A kernel outside the loop strides over its work, so it needs no more blocks than fill a GPU.
_MOST_BLOCKS = 1 << 14
_NEVER = 1 << 62


def plan_of(program: str, shared_bytes: int) -> dict[str, Any]:
    """The fields are those of `Plan` in rust/scan/src/cuda."""
    try:
        plan: dict[str, Any] = json.loads(scan_devices.cuda_plan(program, shared_bytes))
    except ValueError as error:
        raise Declined(str(error)) from error
    return plan


class _Buffers(dict[int, Tensor]):
    """Dense tensors by number. One that nobody has given is made when it is first needed."""

    def __init__(self, described: list[dict[str, Any]], device: torch.device) -> None:
        super().__init__()
        self.described, self.device, self.repeats = described, device, {"once": 1}

    def dtype(self, buffer: int) -> torch.dtype:
        each = self.described[buffer]
        return torch.int64 if not each["is_float"] else torch.float32 if each["bytes"] == 4 else torch.float64

    def give(self, buffer: int | None, tensor: Tensor) -> None:
        if buffer is not None:
            self[buffer] = with_memory(tensor).to(self.device).contiguous()

    def is_stepped(self, buffer: int) -> bool:
        return bool(self.described[buffer]["repeat"] == "each_step")

    def __missing__(self, buffer: int) -> Tensor:
        shape = self.repeats[self.described[buffer]["repeat"]], self.described[buffer]["len"]
        return self.setdefault(buffer, torch.empty(shape, dtype=self.dtype(buffer), device=self.device))


class Kernels:
    """A program, compiled for one device."""

    def __init__(self, program: str, device: torch.device) -> None:
        gpu = gpu_of(device)
        self.device, self.plan = device, plan_of(program, gpu.shared_bytes)
        launches = [each for stage in STAGES for each in self.plan[stage]]
        kernels = [self.plan["recurrence"], *(each["kernel"] for each in launches if "kernel" in each)]
        self.module = Module(
            gpu, self.plan["source"], {each["name"]: each["shared_bytes"] for each in kernels}
        )
        views = [view for each in launches if "product" in each for view in each["product"]["views"]]
        used = {buffer for each in kernels for buffer in each["buffers"]} | {view["buffer"] for view in views}
        described = (self.plan["buffers"][buffer] for buffer in used)
        self.bytes_per_step = sum(
            each["bytes"] * each["len"] for each in described if each["repeat"] == "each_step"
        )

    def run(self, program: Program, launch: Launch) -> None:
        plan, buffers = self.plan, _Buffers(self.plan["buffers"], self.device)
        timeline, ports = Timeline.of(program, launch), ports_of(launch)
        fault = torch.zeros(1, dtype=torch.int32, device=self.device) if plan["may_fault"] else None
        for buffer, constant in zip(plan["constants"], ports.constants, strict=True):
            buffers.give(buffer, constant)
        for buffer in plan["totals"]:
            buffers[buffer].zero_()
        self._launch_all(plan["before"], buffers, fault, 1)

        carries = list(ports.carries)
        main = [(index, each) for index, each in enumerate(plan["carries"]) if each["end"] is not None]
        for stretch in timeline.stretches(
            *launch.steps, max(budget(self.device) // max(self.bytes_per_step, 1), 1)
        ):
            for each, carry in zip(plan["carries"], carries, strict=True):
                buffers.give(each["start"], carry)
                if each["end"] is None:
                    buffers[each["start"]] = buffers[each["start"]][-1 - stretch.segment]
            for (_, each), snapshot in zip(main, ports.snapshots, strict=False):
                buffers[each["snapshots"]] = snapshot[stretch.segment]
            self._run_stretch(timeline, stretch, buffers, fault, ports)
            for index, each in main:
                carries[index] = buffers[each["end"]]
                del buffers[each["end"]]

        self._launch_all(plan["after"], buffers, fault, 1)
        # This waits for the device, so only the programs that can fault have a flag.
        if fault is not None and (found := int(fault)):
            raise Fault(" and ".join(cause for bit, cause in _FAULTS.items() if found & bit))
        results = [carries[index] for index, _ in main] + [buffers[buffer] for buffer in plan["sums"]]
        for target, result in zip([*ports.finals, *ports.sums], results, strict=True):
            target.copy_(result.view(target.shape))

    def _run_stretch(
        self,
        timeline: Timeline,
        stretch: Stretch,
        buffers: _Buffers,
        fault: Tensor | None,
        ports: Ports[Tensor],
    ) -> None:
        plan, (start, count, span, segment, done) = self.plan, stretch
        buffers.repeats |= {"each_step": span, "each_replayed": timeline.every}
        for buffer, pieces in zip(plan["slices"], ports.slices, strict=True):
            if buffer is not None:
                buffers.give(buffer, timeline.take(pieces, start, span))
        targets = [timeline.take([stack], start, count) for stack in ports.stacks]
        for buffer, target in zip(plan["stacks"], targets, strict=True):
            if span == count and target.is_contiguous():
                buffers.setdefault(buffer, target)
        self._launch_all(plan["early"], buffers, fault, span)

        def first_to_run(buffer: int) -> int:
            tensor = buffers[buffer]
            is_backwards = timeline.reverse and buffers.is_stepped(buffer)
            return tensor.data_ptr() + (tensor.nbytes // span * (span - 1) if is_backwards else 0)

        kernel, first = plan["recurrence"], timeline.start_of(segment + 1) - start
        first_snapshot = int(done > 0) if ports.snapshots else _NEVER
        counts = count, span, -1 if timeline.reverse else 1, first, timeline.every, first_snapshot
        arguments = [*map(first_to_run, kernel["buffers"]), _address(fault), *counts]
        self.module.launch(
            kernel["name"], -(-kernel["threads"] // kernel["block"]), kernel["block"], arguments
        )
        for each in plan["parts"]:
            if (total := buffers[each["total"]]).numel():
                total += buffers[each["parts"]].view(-1, total.numel()).sum(0)

        buffers.repeats["each_step"] = count
        for buffer in filter(buffers.is_stepped, buffers):
            buffers[buffer] = timeline.leading(buffers[buffer], count)
        self._launch_all(plan["late"], buffers, fault, count)
        for buffer, target in zip(plan["stacks"], targets, strict=True):
            if buffers[buffer] is not target:
                target.copy_(buffers[buffer].view(target.shape))
        for buffer in list(filter(buffers.is_stepped, buffers)):
            del buffers[buffer]

    def _launch_all(self, launches: list[Any], buffers: _Buffers, fault: Tensor | None, steps: int) -> None:
        for launch in launches:
            if kernel := launch.get("kernel"):
                blocks = -(-(kernel["threads"] + steps * kernel["threads_per_step"]) // kernel["block"])
                arguments = [
                    *(buffers[each].data_ptr() for each in kernel["buffers"]),
                    _address(fault),
                    steps,
                ]
                self.module.launch(kernel["name"], min(blocks, _MOST_BLOCKS), kernel["block"], arguments)
            else:
                _multiply(buffers, steps, **launch["product"])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _multiply(buffers: _Buffers, steps: int, domain: list[int], views: list[Any], onto: bool) -> None:
    def strided(buffer: int, offset: int, strides: list[int]) -> Tensor:
        tensor = buffers[buffer]
        per_step = buffers.described[buffer]["len"] if buffers.is_stepped(buffer) else 0
        return tensor.as_strided(
            [steps, *domain], [per_step, *strides], int(tensor.storage_offset()) + offset
        )

    place, left, right = (strided(**view) for view in views)
    result = contract(left, right, [axis for axis, stride in enumerate(place.stride()) if stride == 0])
    place = place.as_strided(result.shape, place.stride())
    if onto:
        place.add_(result)
    else:
        place.copy_(result)
