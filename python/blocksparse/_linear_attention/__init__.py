"""Attention without a softmax over the whole past, from a state of constant size."""

from .api import linear_attention

__all__ = ["linear_attention"]
