"""What the codecs of Zarr's two formats do with a chunk."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tare.array.stored import compress
from tare.array.views import with_four_axes


def encode_chunk(values: NDArray[Any], options: dict[str, Any], was_decoded: bool) -> bytes:
    """To change part of a chunk, Zarr decodes it and encodes it again. Its other values have then
    used up their bound, so it loses nothing more."""
    if was_decoded or values.dtype.kind != "f":
        options = {}
    elif options.keys() & {"abs_error", "rel_error"} and "fill_value" not in options:
        options = {**options, "fill_value": _likely_fill(values)}
    return compress(with_four_axes(values), **options, threads=1)


def _likely_fill(values: NDArray[Any]) -> float | None:
    """The extreme that stands furthest apart, in all of its places together.

    xarray writes a `_FillValue` such as -99.9 for NaN, tells no codec of it, and knows it again
    only if it is exact.
    """
    finite = values[np.isfinite(values)]
    if not finite.size:
        return None
    low, high = finite.min(), finite.max()
    above, below = finite[finite > low], finite[finite < high]
    if not above.size:
        return float(low)
    of_low = (float(above.min()) - float(low)) * (finite.size - above.size)
    of_high = (float(high) - float(below.max())) * (finite.size - below.size)
    return float(low if of_low > of_high else high)
