"""Names for the kinds of array. Shapes are written with these letters:

B rows, T new tokens, K keys (cached and new), S source tokens, D width, H heads,
G heads of keys and values, W width of a head, R its rotary features, E experts, V vocabulary.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = Any  # of floats: NumPy's own, or the box in which autograd traces one
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]
Shape = tuple[int, ...]
Weights = Mapping[str, Array]
