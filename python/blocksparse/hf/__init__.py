"""Makes a Hugging Face transformers model attend through `blocksparse.attention`."""

from ._use import new_cache, use

__all__ = ["new_cache", "use"]
