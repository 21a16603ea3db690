"""From the mask that transformers would build to the arguments of `attention`.

Transformers describes a mask as nested closures over (batch, head, query, key) and gives that, with the
padding and the cache's offsets, to a mask function, whose result it hands to every attention layer.
`describe` reads the closures into a `Mask` instead of calling them, so nothing of size length x length is
made. On the way to the layers only a 4-D tensor is sure to survive (generation, checkpointing, hooks), so a
`Mask` travels packed in one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._backend import UnsupportedError

_MAGIC = int.from_bytes(b"blocks")
_HEADER = 9


class Mask(NamedTuple):
    causal: bool
    window: int | None
    q_offset: int
    kv_offset: int
    left_padding: Tensor | None = None  # [batch]
    key_mask: Tensor | None = None
    document_ids: Tensor | None = None

    def pack(self, batch: int) -> Tensor:
        """On the CPU, so that reading it back does not wait for an accelerator."""
        parts = [self.left_padding, self.key_mask, self.document_ids]
        tables = [
            torch.empty(batch, 0, device="cpu") if x is None else x.cpu().view(batch, -1) for x in parts
        ]
        widths = [table.shape[1] for table in tables]
        fields = [_MAGIC, self.causal, self.window or 0, self.q_offset, self.kv_offset, *widths, sum(widths)]
        header = torch.tensor(fields, device="cpu").expand(batch, -1)
        return torch.cat([header, *(table.long() for table in tables)], dim=1)[:, None, None]

    @classmethod
    def unpack(cls, packed: object, device: torch.device) -> Self:
        header: list[int] = []
        if isinstance(packed, Tensor) and packed.dtype == torch.int64 and packed.shape[1:3] == (1, 1):
            rows = packed[:, 0, 0].cpu()
            header = rows[0, :_HEADER].tolist()
        if len(header) != _HEADER or header[0] != _MAGIC or rows.shape[1] != _HEADER + header[-1]:
            raise UnsupportedError(
                f"attention_mask of shape {tuple(getattr(packed, 'shape', ()))} was prepared by the caller "
                "or changed by the model, and says nothing of positions; pass a 2-D padding mask, and "
                "position_ids for packed sequences"
            )
        _, causal, window, q_offset, kv_offset, *widths, _ = header
        left_padding, key_mask, ids = rows[:, _HEADER:].split(widths, dim=1)
        return cls(
            bool(causal),
            window or None,
            q_offset,
            kv_offset,
            left_padding[:, 0] if widths[0] else None,
            key_mask.bool().to(device, non_blocking=True) if widths[1] else None,
            ids.to(device, non_blocking=True) if widths[2] else None,
        )


@dataclass
class _Rules:
    """The rules that a mask's closures join by "and"."""

    causal: bool = False
    past_windows: list[int] = field(default_factory=list)
    windows: list[int] = field(default_factory=list)
    labels: list[Tensor] = field(default_factory=list)  # A query sees the keys that share all its labels.

    def read(self, function: Callable[..., Any], positions: Tensor) -> None:
        name = getattr(function, "__qualname__", repr(function)).partition(".<locals>")[0]
        is_known = getattr(function, "__module__", None) == "transformers.masking_utils"
        cells = (
            zip(function.__code__.co_freevars, function.__closure__ or (), strict=True) if is_known else ()
        )
        captured = {variable: cell.cell_contents for variable, cell in cells}
        match name if is_known else None:
            case "and_masks":
                for operand in captured["mask_functions"]:
                    self.read(operand, positions)
            case "causal_mask_function":
                self.causal = True
            case "bidirectional_mask_function":
                pass
            case "sliding_window_overlay":
                self.past_windows.append(captured["sliding_window"])
            case "sliding_window_bidirectional_overlay":
                self.windows.append(captured["sliding_window"] + 1)
            case "chunked_overlay":
                self.labels.append(
                    (positions - captured["left_padding"].cpu()[:, None]) // captured["chunk_size"]
                )
            case "packed_sequence_mask_function":
                self.labels.append(captured["packed_sequence_mask"].cpu().gather(1, positions))
            case "remap_positions_for_packed_sequence":
                # Within a packed sequence the positions are consecutive, so distances do not change.
                self.read(captured["mask_function"], captured["position_ids"].cpu().gather(1, positions))
            case _:
                raise _unsupported(name)


def _unsupported(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"this model's mask_function uses {name}, which blocksparse.hf cannot honour; "
        'go back with model.set_attn_implementation("sdpa")'
    )


def describe(
    batch_size: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | None = None,
    cache_position: Tensor | None = None,
    **_: object,
) -> Tensor:
    """The mask function that transformers calls, once for each kind of layer in a forward pass."""
    # Early 5.x releases give the queries' positions in place of their offset.
    q_offset, kv_offset = int(q_offset if cache_position is None else cache_position[0]), int(kv_offset)
    rules = _Rules()
    rules.read(
        mask_function, torch.arange(kv_offset, kv_offset + kv_length, device="cpu").expand(batch_size, -1)
    )
    if rules.past_windows and not rules.causal:
        raise _unsupported("sliding_window_overlay without causality")
    mask = Mask(rules.causal, min(rules.past_windows + rules.windows, default=None), q_offset, kv_offset)

    if rules.labels:
        _, ids = torch.stack(rules.labels, dim=2).flatten(0, 1).unique(dim=0, return_inverse=True)
        mask = mask._replace(document_ids=ids)
    if attention_mask is not None:
        is_real = attention_mask.cpu().bool()
        # A static cache is longer than the mask; its unused slots are hidden.
        shown = torch.nn.functional.pad(is_real, (-kv_offset, kv_offset + kv_length - is_real.shape[1]))
        if not (is_real.all() and (rules.causal or shown.all())):
            mask = mask._replace(left_padding=is_real.byte().argmax(dim=1), key_mask=shown.contiguous())
    return mask.pack(batch_size)
