"""`scan`: a loop over a sequence whose step is plain torch.

A call becomes a `Problem` (flat lists of leaves, time on axis 0), which one of three back ends runs:
the plain loop, torch's own scan operator, or the native engine (record, lower, plan, execute).
"""

from .api import explain, scan, scan_until
from .errors import ScanError

__all__ = ["ScanError", "explain", "scan", "scan_until"]
