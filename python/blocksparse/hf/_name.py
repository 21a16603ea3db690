"""The name of our attention among those of transformers."""

# Transformers treats a name that holds "flash", "sdpa", "flex_attention" or "/" specially.
NAME = "blocksparse"
