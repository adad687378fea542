from dataclasses import replace

import torch

from tests.predictions import categorical
from uqmed.tasks import Segmentation


def test_specks_and_objects_off_the_centre_leave_the_masks_and_not_the_probabilities():
    logits = torch.full((1, 1, 9, 9, 5), -4.0)
    logits[..., 3:6, 3:6, 1:3] = logits[..., 4, 4, 3] = logits[..., :2, :2, :3] = 4
    prediction = Segmentation(smallest_slice=3, keep_central=True).postprocessed(categorical(logits))
    expected = torch.zeros_like(logits, dtype=torch.bool)
    expected[..., 3:6, 3:6, 1:3] = True
    assert torch.equal(prediction.output.bool(), expected) and torch.equal(prediction.logits, logits)
    flipped = replace(prediction).resample_(lambda maps, fill=None: maps.flip(-1))
    assert torch.equal(flipped.masks, expected.flip(-1))
