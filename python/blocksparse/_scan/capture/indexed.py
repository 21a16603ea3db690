"""The results of operators that took a tensor as their index, and their nodes in the autograd graph.

Autograd holds such an index as a number. The recorder puts the tensor back in the nodes that it knows of, so no other
node may hold that number. But autograd makes the node of a view anew once the version of its memory has moved.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import torch_private as private
from .operators import written_slots
from .trace import OperatorCall, Slot


class Indexed:
    def __init__(self) -> None:
        self.index_of_node: dict[Any, Slot] = {}
        self._results: list[Tensor] = []
        self._waiting: list[tuple[Tensor, Slot]] = []
        # Those that have a node, each with its version and the number of calls before it.
        self._starts: list[tuple[Tensor, int, int]] = []

    def add(self, result: Tensor, index: Slot) -> None:
        self._results.append(result)
        self._waiting.append((result, index))

    def find_nodes(self, time: int) -> None:
        """Autograd gives a result its node only once the operator has left the recorder."""
        for result, index in self._waiting:
            if result.grad_fn is not None:
                self.index_of_node[result.grad_fn] = index
                self._starts.append((result, private.version(result), time))
        self._waiting.clear()

    def share_memory_with(self, tensor: Tensor) -> bool:
        return any(private.share_memory(tensor, result) for result in self._results)

    def have_moved(self) -> bool:
        return any(private.version(result) != version for result, version, _ in self._starts)

    def have_moved_unseen(self, calls: Sequence[OperatorCall], tensor_at: Callable[[Slot], Tensor]) -> bool:
        """Whether a version has moved more often than operators wrote, as by `mark_dirty` or `unsqueeze_`."""
        writes: Counter[int] = Counter()
        end = len(calls)
        for result, version, time in reversed(self._starts) if self.have_moved() else ():
            written = [tensor_at(slot) for call in calls[time:end] for slot in written_slots(call)]
            writes.update(map(private.storage_id, filter(private.is_plain, written)))
            if private.version(result) - version > writes[private.storage_id(result)]:
                return True
            end = time
        return False
