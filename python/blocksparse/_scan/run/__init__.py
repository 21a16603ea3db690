"""Runs a `CompiledStep` on an `Engine`: all that the engines share, which is noise, autograd and the check."""
