import pytest
import torch
from torch.nn.functional import one_hot

from retina.model.box_coder import DistributionBoxCoder

BOX_CODER = DistributionBoxCoder(4)
ANCHOR = torch.tensor([4084.0, 4084, 4116, 4116])  # of stride 8, at coordinates that half precision rounds


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_distribution_coder_decodes_bins_as_strides_from_anchor_center(dtype):
    logits = 100 * one_hot(torch.tensor([0, 1, 4, 15]), 16).flatten().to(dtype)
    assert BOX_CODER.decode(logits, ANCHOR).tolist() == [4108, 4100, 4124, 4212]


@pytest.mark.parametrize("box", [[4050.5, 4091, 4103, 4200], [4102, 4103, 4105, 4106]])
def test_distribution_coder_round_trip_even_if_box_excludes_anchor_center(box):
    bins = BOX_CODER.encode(torch.tensor(box).float(), ANCHOR)
    lower_bins = one_hot(bins.floor().long(), 16).float()
    upper_bins = one_hot(bins.ceil().long(), 16).float()
    probabilities = torch.lerp(lower_bins, upper_bins, bins.frac()[:, None])
    assert BOX_CODER.decode(probabilities.log().flatten(), ANCHOR).tolist() == pytest.approx(box, abs=1e-3)


def test_distribution_coder_never_decodes_negative_size():
    logits = 100.0 * one_hot(torch.zeros(4, dtype=torch.int64), 16).flatten()
    x1, y1, x2, y2 = BOX_CODER.decode(logits, ANCHOR).tolist()
    assert (x2, y2) == (x1, y1)
