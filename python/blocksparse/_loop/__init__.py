"""`Loop`: a recurrence written as named layers that may refer to the previous iteration.

`loop` builds the graph of `nodes`. On a call, `arguments` checks what was passed, `program` turns the needed
nodes into a step, and `run` gives that step to `scan`, holding rows that have ended.
"""

from .loop import Loop
from .nodes import PrevTensorRef

__all__ = ["Loop", "PrevTensorRef"]
