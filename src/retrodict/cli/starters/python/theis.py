"""Theis's solution for a well in a confined aquifer, in metres and days."""

from typing import Any

import numpy as np
from scipy.special import exp1

RATE, THICKNESS = 800.0, 10.0


def drawdown(k: float, storage: float, time: Any, radius: Any) -> Any:
    return RATE / (4 * np.pi * k * THICKNESS) * exp1(radius**2 * storage / (4 * k * time))
