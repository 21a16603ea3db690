from . import attention, linear, linear_attention, patterns, runtime, scan

__all__ = ["attention", "linear", "linear_attention", "patterns", "runtime", "scan"]
