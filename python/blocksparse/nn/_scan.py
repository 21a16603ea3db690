"""`Scan`: a scan whose step is a module, and is recorded once."""

# Dynamo cannot evaluate the annotations of a nested function.
from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from .._backend import check_backend
from .._scan.explanation import Explanation, explain_problem
from .._scan.problem import Problem
from .._scan.recordings import Recordings
from .._scan.route import SCAN_BACKENDS, enter, is_one_operator, solve


class Scan(nn.Module):
    """`layer(init, xs, *args)` equals `scan(lambda carry, x: step(carry, x, *args), init, xs, ...)`.

    The step is recorded once and not at every call, so the layer suits short sequences and streams. It is recorded
    again when shapes (not the length), dtypes, the device, the grad mode or autocast change, or any attribute of the
    step's modules. Globals are read once: `reset` forgets them. Under `torch.compile` the layer is one operator.

    Args:
        step: a module, `(carry, x, *args) -> (carry, y)`. It is registered as `step`.
        dim, reverse, out_dim, checkpoint, backend: as for `scan`.
    """

    __module__ = "blocksparse.nn"

    def __init__(
        self,
        step: nn.Module,
        *,
        dim: int = 0,
        reverse: bool = False,
        out_dim: int = 0,
        checkpoint: int | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(step, nn.Module):
            raise TypeError(
                f"step must be an nn.Module, got {step!r:.80}; give a function to blocksparse.scan"
            )
        check_backend(backend, SCAN_BACKENDS)
        self.step = step
        self.dim, self.reverse, self.out_dim = dim, reverse, out_dim
        self.checkpoint, self.backend = checkpoint, backend
        self._recordings = Recordings()
        # So that a bad option is refused here, and not at the first call.
        self._problem(None, None, (), 0, None)

    def forward(
        self, init: Any, xs: Any = None, *args: Any, steps: int | None = None, lengths: Tensor | None = None
    ) -> tuple[Any, Any]:
        """The last carry and the stacked outputs. Tensors in `args` may be new at each call, and get gradients."""

        def run(chosen: str, as_operator: bool = False) -> tuple[Any, Any]:
            problem = self._problem(init, xs, args, steps, lengths)
            if problem.has_nothing_to_scan:
                return init, []
            return solve(problem, chosen, self._recordings, as_operator=as_operator)

        return run(self.backend, True) if is_one_operator(self.backend) else enter(run, self.backend)

    def explain(
        self, init: Any, xs: Any = None, *args: Any, steps: int | None = None, lengths: Tensor | None = None
    ) -> Explanation:
        """How a call with these arguments would run, as `blocksparse.explain` says it of a scan."""
        return explain_problem(self._problem(init, xs, args, steps, lengths), self.backend, self._recordings)

    def reset(self) -> None:
        """Forget the recordings, so that the next call reads the step's globals again."""
        self._recordings.clear()

    def extra_repr(self) -> str:
        names = ("dim", "reverse", "out_dim", "checkpoint", "backend")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _problem(self, init: Any, xs: Any, args: Any, steps: int | None, lengths: Tensor | None) -> Problem:
        return Problem(
            self.step,
            init,
            xs,
            args,
            dim=self.dim,
            reverse=self.reverse,
            out_dim=self.out_dim,
            steps=steps,
            lengths=lengths,
            checkpoint=self.checkpoint,
        )
