"""`scan`: a loop over a sequence whose step is plain torch.

A call becomes a `Problem`, and `route.py` chooses what runs it. For an engine, the way is

    capture/  ->  Trace  ->  lower/  ->  CompiledStep  ->  run/ and backends/
"""

from .api import explain, scan
from .errors import ScanError
from .while_loop import while_loop

__all__ = ["ScanError", "explain", "scan", "while_loop"]
