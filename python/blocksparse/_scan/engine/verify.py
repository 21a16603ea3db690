"""The last defence: a new program must give, for the recorded step, what torch gave.

It catches what no guard can see, such as a compiled extension that writes to a tensor's memory. It looks for gross
errors only, since rounding may move any value a little, and a value at a threshold by a lot.
"""

import torch
from torch import Tensor

from ..errors import Declined
from ..record.recording import Recording
from .programs import Programs
from .run import Inputs, Run

_MOST_RELATIVE_ERROR = 0.05
_MOST_WRONG_SHARE = 0.05


def _magnitude(tensor: Tensor) -> float:
    return float(tensor.double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


@torch.no_grad()
def verify(recording: Recording, programs: Programs) -> None:
    run = Run(recording, programs, 1, False, [0] * len(recording.y))
    finals, kept = run.forward(
        Inputs(recording.carry, [leaf[None] for leaf in recording.x], recording.captured())
    )
    given = max(
        (_magnitude(leaf) for leaf in recording.carry + recording.x if leaf.is_floating_point()), default=0
    )
    for ours, theirs in zip([*finals, *kept.ys.values()], recording.new_carry + recording.y, strict=True):
        # A result that cancels to nearly nothing is all rounding, on the scale of what went in.
        noise = max(given, 1) * torch.finfo(theirs.dtype).eps ** 0.5 if theirs.is_floating_point() else 0
        is_wrong = (ours.double() - theirs.double()).abs() > _MOST_RELATIVE_ERROR * _magnitude(theirs) + noise
        if is_wrong.sum() > _MOST_WRONG_SHARE * theirs.numel():
            raise Declined("replaying the step's operations does not give what torch gave")
    programs.is_verified = True
