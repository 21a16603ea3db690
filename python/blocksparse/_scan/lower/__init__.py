"""From a `Trace` of torch operators to a `Graph` of the engine's instructions. The table of operators is in `ops/`."""
