"""Reads the random generators that torch does not own, to see whether a step moves one."""

import ctypes
import gc
import random
import sys
from collections.abc import Callable
from functools import partial
from itertools import islice
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor

from .. import torch_private as private

_MOST_OBJECTS_SEARCHED = 500
# 624 words and a position.
_TWISTER_BYTES = 625 * 4


def _neighbours(thing: Any) -> list[Any]:
    if isinstance(thing, FunctionType):
        names = [thing.__globals__.get(name) for name in thing.__code__.co_names]
        return [*gc.get_referents(*thing.__closure__ or ()), *names, *(thing.__defaults__ or ())]
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, partial):
        return [thing.func, *thing.args, *thing.keywords.values()]
    if isinstance(thing, (list, tuple, dict)):
        return list(islice(thing.values() if isinstance(thing, dict) else thing, _MOST_OBJECTS_SEARCHED))
    if isinstance(thing, torch.nn.Module):
        own = [value for name, value in vars(thing).items() if name not in private.MODULE_FIELDS]
        return [*own, *thing.children()]
    owner = getattr(thing, "__self__", None) if callable(thing) else None
    return [owner, *getattr(thing, "__dict__", {}).values()]


def random_state_reader(step: Any) -> Callable[..., list[Any]]:
    """A function that reads Python's and NumPy's global generators, and any others within a few links of `step`.

    Unless called with `with_spare=True`, it misses a draw of the one normal number that NumPy keeps in reserve. That
    will do for what is watched twice, since the next draw moves the generator.
    """
    numpy_random = sys.modules.get("numpy.random")
    numpy_kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    dead_ends = (Tensor, int, float, str, type, type(None), type(sys))
    readers: list[Callable[[], Any]] = [random.getstate]
    queue, seen = [step], {id(step)}
    for thing in queue:
        if isinstance(thing, random.SystemRandom):
            readers.append(thing.random)
        elif isinstance(thing, random.Random):
            readers.append(thing.getstate)
        elif isinstance(thing, numpy_kinds):
            readers.append(partial(_numpy_state, thing))
        elif len(queue) < _MOST_OBJECTS_SEARCHED:
            found = {id(each): each for each in _neighbours(thing) if not isinstance(each, dead_ends)}
            queue += [each for key, each in found.items() if key not in seen]
            seen |= found.keys()
    return lambda with_spare=False: [_global_numpy_state(with_spare), *[read() for read in readers]]


def _numpy_state(generator: Any) -> Any:
    state = (
        generator.get_state(legacy=False)
        if hasattr(generator, "get_state")
        else generator.bit_generator.state
    )
    parts = [*state.pop("state").values(), *state.values()]
    return [part.tobytes() if hasattr(part, "tobytes") else part for part in parts]


def _global_numpy_state(with_spare: bool) -> Any:
    module = sys.modules.get("numpy.random")
    if module is None:
        return None
    bits = module.get_bit_generator()
    if with_spare or type(bits) is not module.MT19937:
        return _numpy_state(module)
    # `get_state` copies word by word, and would be a sixth of the fixed cost of a call.
    return ctypes.string_at(bits.ctypes.state_address, _TWISTER_BYTES)
