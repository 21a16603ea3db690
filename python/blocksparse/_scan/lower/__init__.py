"""From a trace of torch operators to the engine's small instruction set."""
