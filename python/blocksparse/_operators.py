"""Registers the operators of `torch.ops.blocksparse`.

`torch.library.custom_op` would import dynamo, which takes a second. And torch searches all loaded modules once for each
file that registers a fake kernel, so only this one does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Function = Callable[..., Any]

_library = torch.library.Library("blocksparse", "FRAGMENT")


def define(
    schema: str,
    kernel: Function,
    fake: Function,
    *,
    tags: Sequence[torch.Tag] = (),
    on_cpu: Function | None = None,
    save: Function | None = None,
    backward: Function | None = None,
    batched: Function | None = None,
) -> Function:
    """`kernel` serves every device that has none of its own. `save` keeps what `backward` needs."""
    name = _library.define(schema, tags=tuple(tags))
    operator: Any = getattr(torch.ops.blocksparse, name).default
    _library.impl(operator, kernel, "CompositeExplicitAutograd")
    if on_cpu is not None:
        _library.impl(operator, on_cpu, "CPU")
    torch.library.register_fake(operator, fake, lib=_library)
    if backward is not None:
        torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)
    if batched is not None:
        torch.library.register_vmap(operator, batched, lib=_library)
    return operator  # type: ignore[no-any-return]
