"""A colour for each structure, the same in the report and in DICOM."""

import colorsys

# Okabe and Ito's, brightened for a dark image. Neighbours in the list, as left and right are, differ most.
_FIRST = (
    (255, 196, 0),
    (86, 190, 255),
    (0, 214, 150),
    (255, 110, 50),
    (235, 130, 200),
    (245, 245, 130),
    (130, 130, 255),
)
_GOLDEN = 0.618034


def colour_of(index: int) -> tuple[int, ...]:
    if index < len(_FIRST):
        return _FIRST[index]
    shades = colorsys.hsv_to_rgb(index * _GOLDEN % 1, (0.9, 0.5, 0.7)[index % 3], (1, 1, 0.85)[index % 3])
    return tuple(round(255 * shade) for shade in shades)
