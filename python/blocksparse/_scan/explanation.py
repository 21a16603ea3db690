"""What `explain` returns."""

from dataclasses import dataclass
from textwrap import indent
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .engine.native import NativeStep


@dataclass(frozen=True, repr=False)
class Explanation:
    """How `scan` would run a step. Print it to see what runs before, inside and after the loop."""

    native: bool
    # What stops the native engine, with the line of the step that does it.
    reason: str | None
    _plan: str = ""

    def __repr__(self) -> str:
        return f"native\n{self._plan}" if self.native else f"plain loop: {self.reason}"


def describe(step: "NativeStep") -> Explanation:
    programs, memory = step.programs, step.programs.memory
    parts = ["forward:", indent(programs.forward.plan.describe(1), "  ")]
    if step.recording.seeds:
        if memory.replay_steps is None:
            kept = f"keeps {len(memory.residuals)} values a step besides xs and ys"
        else:
            kept = f"keeps the carry every {memory.replay_steps} steps"
        outputs = frozenset(index for index, seed in enumerate(step.recording.seeds) if seed is not None)
        backward = programs.backward(step.recording, outputs)[-1].program
        parts += [f"backward ({kept}):", indent(backward.plan.describe(memory.replay_steps or 1), "  ")]
    return Explanation(True, None, "\n".join(parts))
