"""Makes a Hugging Face transformers model attend through `blocksparse.attention`."""

from ._use import use

__all__ = ["use"]
