"""The pretraining objectives: how text becomes inputs and labels, and how those are scored."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]
