"""`filter.min_image_side` and `filter.max_image_aspect`, on images that are upright."""

import numpy as np
import pyarrow as pa

from tokloom.core.settings import FilterSettings
from tokloom.store.arrays import Array
from tokloom.store.tables import numbers


def failing_sizes(checks: pa.Table, settings: FilterSettings) -> dict[str, Array]:
    """For each key that is set, bool: the checked images that it drops."""
    short, long = np.sort([numbers(checks["width"]), numbers(checks["height"])], axis=0)
    failing = {}
    if settings.min_image_side:
        failing["min_image_side"] = short < settings.min_image_side
    if settings.max_image_aspect:
        failing["max_image_aspect"] = long / short > settings.max_image_aspect
    return failing
