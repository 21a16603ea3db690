"""`BlockSparseLinear`: a linear layer that stores and trains only some tiles of its weight."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._backend import UnsupportedError, check_backend, fall_back
from .._native import linear as native
from .._patterns import BlockPattern2d
from .._patterns.arguments import length, share_of, to_numpy
from . import _linear_ops as ops
from . import _linear_torch as in_torch
from ._checks import autocast_dtype, check_input, check_pattern
from ._weights import copy_of_bias, current, is_source_of, parameter_like


class BlockSparseLinear(nn.Module):
    """`x @ W.T + bias`, where W is zero outside the pattern's tiles, whose row is the output block.

    `weight` is `[tiles, block, block]`, output by input, and the `layout` buffer holds each tile's
    (output block, input block), sorted. Tiles on the far edges may be short: their padding reaches no result
    and gets no gradient. Every tile is `BlockPattern2d.full`; `dense` is the lower triangle.
    """

    __module__ = "blocksparse.nn"

    layout: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        pattern: BlockPattern2d,
        bias: bool = True,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_pattern(pattern, BlockPattern2d)
        check_backend(backend)
        self.in_features = length("in_features", in_features)
        self.out_features = length("out_features", out_features)
        self.backend = backend
        self._pattern = pattern
        layout = self._list_tiles()
        options: dict[str, Any] = {"device": device, "dtype": dtype}
        self.weight = nn.Parameter(torch.empty(len(layout), self.block_size, self.block_size, **options))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(self.out_features, **options)) if bias else None
        )
        self.register_buffer("layout", torch.tensor(layout, device=self.weight.device))
        self.reset_parameters()

    @property
    def block_size(self) -> int:
        return self._pattern.block_size

    @property
    def pattern(self) -> BlockPattern2d:
        """The pattern that the layer was made with or, once its layout has changed, a list of the tiles."""
        if self.layout.is_meta or np.array_equal(tiles := to_numpy(self.layout), self._list_tiles()):
            return self._pattern
        return BlockPattern2d.from_pairs(self.block_size, tiles)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw as `nn.Linear` does, but by the number of inputs that each output really has."""
        block, (rows, cols) = self.block_size, self.layout.unbind(1)
        widths = (self.in_features - cols * block).clamp(max=block)
        fan_in = widths.new_zeros(self._blocks()[0]).index_add(0, rows, widths)
        bound = torch.where(fan_in > 0, fan_in.float().rsqrt(), 0)
        self.weight.uniform_(-1, 1).mul_(bound[rows, None, None])
        self.weight.copy_(
            in_torch.clear_padding(self.weight, self.layout, self.out_features, self.in_features)
        )
        if self.bias is not None:
            self.bias.uniform_(-1, 1).mul_(
                bound[torch.arange(self.out_features, device=bound.device) // block]
            )

    def forward(self, x: Tensor) -> Tensor:
        weight: Tensor = self.weight
        bias: Tensor | None = self.bias
        check_input("BlockSparseLinear", x, self.in_features, weight)
        if weight.shape[-1] != self.block_size:
            raise ValueError(f"weight must hold tiles of side {self.block_size}, got {tuple(weight.shape)}")
        if dtype := autocast_dtype(x):
            x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        multiply = ops.block_linear if self._uses_operator(x) else in_torch.linear
        if x.ndim == 2:
            return multiply(x, weight, bias, self.layout, self.out_features)
        y: Tensor = multiply(x[None].flatten(0, -2), weight, bias, self.layout, self.out_features)
        return y.reshape(*x.shape[:-1], self.out_features)

    def _uses_operator(self, x: Tensor) -> bool:
        check_backend(self.backend)
        if self.backend == "torch":
            return False
        if self.backend == "native" and not x.is_cpu:
            raise UnsupportedError(
                f'BlockSparseLinear is native on the CPU, not {x.device}. Use backend="auto".'
            )
        if x.dtype not in ops.DTYPES:
            cause = f"there is no kernel for {x.dtype}"
        elif torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
            cause = "a torch.func transform or forward-mode differentiation is active"
        else:
            return True
        if x.is_cpu and (self.backend == "native" or not torch.compiler.is_compiling()):
            fall_back("BlockSparseLinear", cause, self.backend)
        return False

    @classmethod
    @torch.no_grad()
    def from_dense(cls, linear: nn.Linear, block_size: int, density: float, *, backend: str = "auto") -> Self:
        """A copy of `linear` with `density` of its tiles, rounded up: those of largest Frobenius norm.

        Ties go to the earlier tile.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        block = BlockPattern2d.full(block_size).block_size
        by_input = in_torch.pad_to_blocks(current(linear, "weight"), block).permute(1, 2, 0)
        tiles = in_torch.pad_to_blocks(by_input, block).permute(2, 0, 3, 1)
        norms = tiles.cpu().abs().double().square().sum((2, 3))
        if norms.isnan().any():
            raise ValueError("linear.weight holds NaN, so its tiles cannot be ranked; use nan_to_num first")
        kept = norms.flatten().argsort(descending=True, stable=True)[: share_of(norms.numel(), density)]
        grid = torch.zeros_like(norms, dtype=torch.bool).flatten().index_fill(0, kept, True).view(norms.shape)
        # Made on the meta device, so that no random numbers are drawn.
        pattern, has_bias = BlockPattern2d.from_grid(block, grid), linear.bias is not None
        layer = cls(
            linear.in_features, linear.out_features, pattern, has_bias, backend=backend, device="meta"
        )
        layer.to_empty(device=tiles.device)
        layer.weight = parameter_like(linear, "weight", tiles[layer.layout.unbind(1)].contiguous())
        layer.bias = copy_of_bias(linear)
        return layer.train(linear.training)

    @torch.no_grad()
    def to_dense(self) -> nn.Linear:
        """An `nn.Linear` with copies of the parameters, and zeros between the tiles."""
        (rows, cols), block = self._blocks(), self.block_size
        weight = current(self, "weight")
        matrix = weight.new_zeros(rows, block, cols, block)
        matrix.transpose(1, 2)[self.layout.unbind(1)] = weight
        matrix = matrix.view(rows * block, cols * block)[: self.out_features, : self.in_features]
        linear = nn.Linear(self.in_features, self.out_features, self.bias is not None, device="meta")
        linear.weight = parameter_like(self, "weight", matrix.contiguous())
        linear.register_parameter("bias", copy_of_bias(self))
        return linear.train(self.training)

    def extra_repr(self) -> str:
        rows, cols = self._blocks()
        sizes = nn.Linear.extra_repr(self)  # type: ignore[arg-type]
        return f"{sizes}, tiles={len(self.layout)} of {rows * cols}, pattern={self.pattern!r}"

    def _blocks(self) -> tuple[int, int]:
        return -(-self.out_features // self.block_size), -(-self.in_features // self.block_size)

    def _list_tiles(self) -> NDArray[np.int64]:
        offsets, runs = self._pattern._runs(*self._blocks())
        sizes = runs[:, 1] - runs[:, 0]
        rows = np.repeat(np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)), sizes)
        return np.stack([rows, np.arange(len(rows)) + np.repeat(runs[:, 1] - sizes.cumsum(), sizes)], axis=1)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # The layout follows the device and nothing else: `to_empty` and `type` would destroy it.
        before = self.layout
        super()._apply(fn, recurse)
        if self.layout is not before:
            kept = torch.tensor(self._list_tiles(), device="cpu") if before.is_meta else before
            self.layout = kept.to(self.layout.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The tensors alone do not show how wide the layer was.
        metadata = getattr(destination, "_metadata", {}).get(prefix[:-1], {})
        metadata["features"] = [self.in_features, self.out_features]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved = {
            key: state_dict[prefix + key]
            for key in ("weight", "bias", "layout")
            if prefix + key in state_dict
        }
        has_sources = "weight" not in saved and any(
            key.startswith(prefix) and is_source_of("weight", key[len(prefix) :]) for key in state_dict
        )
        try:
            self._check_saved(saved, local_metadata.get("features"), has_sources)
        except ValueError as error:
            error_msgs.append(f"BlockSparseLinear {prefix[:-1]!r} was left unchanged: {error}")
            return
        if "layout" in saved:
            state_dict = {**state_dict, prefix + "layout": saved["layout"].long()}
            self._resize(len(saved["layout"]))
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._pattern = self.pattern

    def _check_saved(self, saved: dict[str, Any], features: Any, has_sources: bool) -> None:
        """`has_sources` says that the weight is saved as what it is computed from."""
        if features not in (None, [self.in_features, self.out_features]):
            raise ValueError(
                f"it has {self.in_features} inputs and {self.out_features} outputs, but the saved layer had "
                f"{features}. Make the layer with the saved sizes."
            )
        for key, tensor in saved.items():
            if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
                raise ValueError(f"the saved {key} must be a plain tensor, got {tensor!r:.60}")
            if tensor.is_meta and not self.layout.is_meta:
                raise ValueError(
                    f"the saved {key} is a meta tensor, without values. Save a layer that has them."
                )
        layout = saved.get("layout", self.layout)
        if layout.dtype not in (torch.int64, torch.int32) or layout.ndim != 2 or layout.shape[1] != 2:
            raise ValueError(
                f"the saved layout must be int64 (tiles, 2), got {layout.dtype} {tuple(layout.shape)}"
            )
        if "layout" in saved and not layout.is_meta:
            tiles = np.ascontiguousarray(to_numpy(layout), np.int64)
            native.check_layout(tiles, self.block_size, (self.out_features, self.in_features))
            if has_sources and len(tiles) != len(self.layout):
                raise ValueError(
                    f"it has {len(self.layout)} tiles, the saved one {len(tiles)}, and a weight that is pruned or "
                    "parametrized cannot be resized. Make the layer with the saved pattern."
                )
            if "weight" not in saved and not has_sources and not np.array_equal(tiles, self._list_tiles()):
                raise ValueError("the saved layout is another one, and comes without its weight. Load both.")
        shapes = {"weight": (len(layout), self.block_size, self.block_size), "bias": (self.out_features,)}
        for key, shape in shapes.items():
            if key in saved and saved[key].shape != shape:
                raise ValueError(
                    f"the saved {key} has shape {tuple(saved[key].shape)}, where this layer and layout need "
                    f"{shape}. Load it with its own layout, into a layer of its sizes and block size."
                )

    def _resize(self, tiles: int) -> None:
        """Make room for that many tiles in the same `Parameter`, which an optimizer may already hold."""
        if tiles != len(self.layout):
            resized = self.weight.new_empty(tiles, self.block_size, self.block_size)
            self.weight.grad = None
            # Only a change of dtype makes autograd forget the old shape while an old graph is alive.
            self.weight.data = resized[:0].to(
                torch.float16 if resized.dtype != torch.float16 else torch.float32
            )
            self.weight.data = resized
            self.layout = self.layout.new_empty(tiles, 2)
