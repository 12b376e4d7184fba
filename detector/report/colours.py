"""One colour for each class, the same in every picture and plot."""

import colorsys

Colour = tuple[int, ...]

IGNORED = (160, 160, 160)
# After the first four, each is the colour of middling lightness that lies farthest from those before it, in CIELAB.
PALETTE = (
    *("#2277bb", "#ff8811", "#22aa33", "#dd2233", "#ee33cc", "#665522", "#ffaacc", "#77ccbb", "#4455ee", "#cccc00"),
    *("#773366", "#eebb88", "#bb88ee", "#ee4488", "#006633", "#aacc77", "#00ccff", "#994400", "#aa8811", "#772299"),
)


def class_colour(index: int) -> Colour:
    """Past the palette, golden-ratio steps around the colour circle keep neighbours apart. A negative index is grey."""
    if index < 0:
        return IGNORED
    if index < len(PALETTE):
        return tuple(bytes.fromhex(PALETTE[index][1:]))
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(index * 0.618034 % 1, 0.7, 1))


def ink_on(colour: Colour) -> str:
    red, green, blue = colour
    return "black" if 0.299 * red + 0.587 * green + 0.114 * blue > 125 else "white"
