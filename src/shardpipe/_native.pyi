import numpy as np
from numpy.typing import NDArray

class KeySet:
    def insert(self, halves: NDArray[np.uint64]) -> NDArray[np.bool_]: ...

def digest_spans(
    data: NDArray[np.uint8], offsets: NDArray[np.int64], kind: int
) -> NDArray[np.uint64]: ...
def permute(positions: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]: ...
