import torch

from tests.helpers import build_tiny_model
from tests.model.architectures import NANO_ARCHITECTURE


def test_batch_norm_head_has_equal_outputs_in_training_and_evaluation_on_unlike_levels():
    head = build_tiny_model(**NANO_ARCHITECTURE).classification_head.train()
    head.output.weight.data.normal_()
    head.norms[0].momentum = 1.0
    features = [torch.randn(2, 16, 32 // step, 24 // step) * step + step for step in (1, 2, 4)]
    training_logits = head(features)
    torch.testing.assert_close(head.eval()(features), training_logits, rtol=0, atol=0.02)
