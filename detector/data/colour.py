import cv2
import numpy as np

_HUES = 180  # OpenCV's steps around the colour circle
_FORWARDS, _BACKWARDS = (cv2.COLOR_RGB2HSV, cv2.COLOR_HSV2RGB), (cv2.COLOR_BGR2HSV, cv2.COLOR_HSV2BGR)


def shift_colours(image: np.ndarray, gains: np.ndarray) -> None:
    """Turn the hue (by up to 0.4 of the circle) and scale the saturation and value of an RGB image, in place."""
    hue, saturation, value = gains.tolist()
    if (hue, saturation, value) == (0, 1, 1):
        return
    # A hue may run past 180 but not below 0. Reading the image as BGR mirrors the circle, so adding turns it back.
    to_hsv, from_hsv = _FORWARDS if hue >= 0 else _BACKWARDS
    cv2.cvtColor(image, to_hsv, dst=image)
    affine = [[1, 0, 0, round(abs(hue) * _HUES)], [0, saturation, 0, 0], [0, 0, value, 0]]
    cv2.cvtColor(cv2.transform(image, np.array(affine)), from_hsv, dst=image)
