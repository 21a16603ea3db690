"""The back ends.

`loop` and `traced` call the user's step. The others are engines: they run the programs of a `CompiledStep`, behind the
interface of `run/engine.py`, and `engines.py` lists them.
"""
