from . import attention, linear, linear_attention, patterns, runtime, scan, scan_devices

__all__ = ["attention", "linear", "linear_attention", "patterns", "runtime", "scan", "scan_devices"]
