"""Steps from many fields, as their authors would write them, or called unchanged from their packages.

Each maker takes the number of steps and returns a `Model`. benches/scan_zoo.py times some of them.
"""

from . import learning, packages, science, stochastic
from .model import MAKERS, Model

__all__ = ["MAKERS", "Model", "learning", "packages", "science", "stochastic"]
