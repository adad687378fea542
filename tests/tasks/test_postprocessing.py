import torch

from tests.predictions import dense, regrid
from uqmed.tasks import Segmentation


def test_specks_and_objects_off_the_centre_leave_the_masks_and_not_the_probabilities():
    logits = torch.full((1, 1, 9, 9, 5), -4.0)
    logits[..., 3:6, 3:6, 1:3] = logits[..., 4, 4, 3] = logits[..., :2, :2, :3] = 4
    prediction = Segmentation(smallest_slice=3, keep_central=True).reduced(dense(logits))
    expected = torch.zeros_like(logits, dtype=torch.bool)
    expected[..., 3:6, 3:6, 1:3] = True
    assert torch.equal(prediction.output.bool(), expected) and torch.equal(prediction.probability, logits.sigmoid())
    flipped = prediction.resampled(regrid((9, 9, 5), (9, 9, 5), -1, 4))
    assert torch.equal(flipped.labels.bool(), expected.flip(-1))
