import cv2
import numpy as np

_LEVELS = np.arange(256)
_HUES = 180  # OpenCV's steps around the colour circle


def shift_colours(image: np.ndarray, gains: np.ndarray) -> None:
    """Turn the hue and scale the saturation and value of an RGB image, in place."""
    hue, saturation, value = gains.tolist()
    if (hue, saturation, value) == (0, 1, 1):
        return
    columns = [np.round(_LEVELS + hue * _HUES) % _HUES, _LEVELS * saturation, _LEVELS * value]
    table = np.stack(columns, 1).round().clip(0, 255).astype(np.uint8)[:, None]
    cv2.cvtColor(image, cv2.COLOR_RGB2HSV, dst=image)
    cv2.LUT(image, table, dst=image)
    cv2.cvtColor(image, cv2.COLOR_HSV2RGB, dst=image)
