"""A continuous map as a DICOM Parametric Map."""

from pathlib import Path

import highdicom
import numpy as np
from pydicom.sr.coding import Code

from uqmed.files import whole_file
from uqmed.io.dicom_out.origin import derived_from, encode, long_string, value_range
from uqmed.io.scan import Scan

SERIES_OFFSET = 2000
ARBITRARY_UNIT = Code("[arb'U]", "UCUM", "arbitrary unit")


def write_parametric_map(path: Path, array: np.ndarray, like: Scan, description: str) -> Path:
    """Write ``array`` (1, *like.shape) as float32, without loss."""
    array = array.astype(np.float32, copy=False)
    low, high = value_range(array)
    mapping = highdicom.pm.RealWorldValueMapping(
        "VALUE", long_string(description), ARBITRARY_UNIT, (low, high), slope=1.0, intercept=0.0
    )
    # The plain linear function allows no window narrower than 1.
    window = highdicom.VOILUTTransformation((low + high) / 2, high - low, voi_lut_function="LINEAR_EXACT")
    with whole_file(path) as partial, derived_from(like, array) as origin:
        parametric_map = highdicom.pm.ParametricMap(
            pixel_array=origin.planes[..., 0],
            contains_recognizable_visual_features=origin.frames[0].header.get("RecognizableVisualFeatures") != "NO",
            real_world_value_mappings=[mapping],
            voi_lut_transformations=[window],
            content_description=long_string(description),
            **origin.multi_frame_arguments(),
            **origin.identity(SERIES_OFFSET, description),
        )
        parametric_map.Laterality = origin.frames[0].header.get("Laterality")
        partial.write_bytes(encode(parametric_map))
    return path
