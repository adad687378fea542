"""Files to images and back. SimpleITK, pydicom and highdicom are imported only for the formats that need them."""

from uqmed.io.finding import FoundImages, find_images, source_files
from uqmed.io.grids import covered, paste, resample_like
from uqmed.io.images import read_image
from uqmed.io.maps import write_map
from uqmed.io.masks import Drawn, open_labels, read_masks
from uqmed.io.scan import DicomSeries, Limits, Scan, Source, content_hash
