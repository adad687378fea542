"""``uqmed serve`` and ``uqmed monitor``: a model that stays loaded, its DICOM node, and the watch on its promises."""
