"""Rejects masks whose shape is unlikely for one unoccluded, untruncated object."""

import cv2
import numpy as np

from training.render.model import Array

_MIN_AREA = 1500  # pixels


def is_intact_object(mask: Array) -> bool:
    """Return False if `mask`, bool [H, W], is tiny, truncated, fragmented or nearly rectangular.

    A rectangle is usually a framed image.
    """
    area = np.count_nonzero(mask)
    if area < _MIN_AREA:
        return False
    edge_pixel_count = max(np.count_nonzero(x) for x in (*mask[[0, -1]], *mask.T[[0, -1]]))
    pixels = mask.astype(np.uint8)
    largest_component_area = cv2.connectedComponentsWithStats(pixels)[2][1:, cv2.CC_STAT_AREA].max()
    *_, width, height = cv2.boundingRect(pixels)
    return bool(
        edge_pixel_count < 0.2 * np.sqrt(area)
        and largest_component_area > 0.93 * area
        and area < 0.9 * width * height
    )
