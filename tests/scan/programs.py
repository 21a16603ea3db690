"""Builds the engine's programs by hand, and runs them on NumPy arrays."""

import numpy as np

from blocksparse._native.scan import Plan, Taps
from blocksparse._scan.lower.graph import Graph
from blocksparse._scan.lower.value import Value
from blocksparse._scan.run.wiring import Tap

DTYPES = {"f32": np.float32, "f64": np.float64, "i64": np.int64}
_KINDS = {np.dtype(dtype): kind for kind, dtype in DTYPES.items()}


def _tapped(tree, arrays):
    """Moves the arrays of nested lists to `arrays`, and leaves a tap for each."""
    if isinstance(tree, list | tuple):
        return [_tapped(each, arrays) for each in tree]
    arrays.append(tree)
    return Tap(len(arrays) - 1)


class Program:
    """`step` takes a value for each array, and returns a dict of `carries` and any of `stacks`, `sums`, `goes_on`."""

    def __init__(self, step, carries, slices=(), constants=()):
        self.graph = graph = Graph("f32")
        self.arrays = {"carries": carries, "slices": [[each] for each in slices], "constants": constants}
        self.length = len(slices[0]) if slices else None
        examples = [carries, [each[0] for each in slices], constants]
        inputs = [[graph.add_input(_KINDS[each.dtype], each.shape) for each in group] for group in examples]
        made = step(*(Value.of(graph, node) for group in inputs for node in group))
        self.nodes = {
            name: [each.as_node() for each in made.get(name, ())] for name in ("carries", "stacks", "sums")
        }
        self.text = graph.to_json(
            carries=[(*pair, False) for pair in zip(inputs[0], self.nodes["carries"], strict=True)],
            slices=inputs[1],
            constants=inputs[2],
            stacks=self.nodes["stacks"],
            sums=self.nodes["sums"],
            goes_on=made["goes_on"].as_node() if "goes_on" in made else None,
        )
        self.plan = Plan(self.text)

    def _blanks(self, name, *leading):
        nodes = [self.graph.nodes[node] for node in self.nodes[name]]
        return [np.full((*leading, *node.shape), -7, DTYPES[node.kind]) for node in nodes]

    def run(self, length=None, **options):
        """Returns the steps that ran, and leaves the outputs in attributes. What is not written stays -7."""
        length = length or self.length
        self.finals, self.stacks = self._blanks("carries"), self._blanks("stacks", length)
        self.sums = self._blanks("sums")
        written = {"finals": self.finals, "stacks": self.stacks, "snapshots": [], "sums": self.sums}
        inputs, outputs, taps = [], [], {}
        for groups, arrays in (self.arrays, inputs), (written, outputs):
            taps |= {name: _tapped(options.pop(name, usual), arrays) for name, usual in groups.items()}
        return self.plan.run(length, inputs, outputs, Taps(**taps), **options)
