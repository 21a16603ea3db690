"""What can go wrong in a scan."""


class ScanError(RuntimeError):
    """The arguments of `scan`, or what its step returned, break the contract."""

    __module__ = "blocksparse"


class Finished(Exception):
    """The steps that were run to be recorded turned out to be the whole scan."""


class Declined(Exception):
    """The native engine cannot run this step; the message says why. It never reaches the user."""
