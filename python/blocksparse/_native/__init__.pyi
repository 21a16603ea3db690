from . import attention, linear, patterns, runtime, scan

__all__ = ["attention", "linear", "patterns", "runtime", "scan"]
