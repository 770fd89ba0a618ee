import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchvision.ops import sigmoid_focal_loss as torchvision_focal_loss

from retina.losses import (
    HardExampleLoss,
    QualityFocalLoss,
    SigmoidFocalLoss,
    SoftmaxFocalLoss,
    class_balanced_weights,
    gamma_schedule,
    hard_negatives,
    inverse_frequency_weights,
    quality_focal_loss,
    sigmoid_focal_loss,
    softmax_focal_loss,
)
from retina.losses.negatives import negative_focal_loss


def compute_value_and_gradient(function, logits):
    logits = logits.detach().requires_grad_()
    value = function(logits)
    return value, torch.autograd.grad(value, logits)[0]


def generate_logits(*shape):
    return 4 * torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
@pytest.mark.parametrize("alpha", [None, 0.25])
def test_sigmoid_focal_loss_equals_torchvision(gamma, alpha):
    targets = (generate_logits(7, 50).T > 3).double()
    torch.testing.assert_close(
        compute_value_and_gradient(lambda x: sigmoid_focal_loss(x, targets, gamma, alpha), generate_logits(50, 7)),
        compute_value_and_gradient(
            lambda x: torchvision_focal_loss(x, targets, alpha or -1, gamma, "sum"), generate_logits(50, 7)
        ),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("logit", [-100, -20, 20, 100])
def test_extreme_logits_have_the_limiting_gradients(logit, dtype):
    """With gamma 0.5, a confident error has a gradient of 1, and a confident correct prediction of 0."""
    logits = torch.full((1, 1), logit, dtype=dtype)
    rows = (torch.tensor([-1]), torch.tensor([True]))
    losses = {
        0: [lambda x: negative_focal_loss(x, *rows, 0.5)[0]],
        1: [lambda x: softmax_focal_loss(torch.cat([x, torch.zeros_like(x)], 1), torch.tensor([0]), 0.5)],
    }
    for target, functions in losses.items():
        targets = torch.full((1, 1), target)
        functions += [lambda x, targets=targets: sigmoid_focal_loss(x, targets, 0.5, None)]
        functions += [lambda x, targets=targets: quality_focal_loss(x, targets, 0.5)]
        is_wrong = (logit > 0) != target
        for function in functions:
            value, gradient = compute_value_and_gradient(function, logits)
            assert value.item() == pytest.approx(abs(logit) * is_wrong, abs=1e-5)
            assert gradient.item() == pytest.approx((1 - 2 * target) * is_wrong, abs=1e-5)


def test_fp16_sum_does_not_overflow():
    logits = torch.full((100_000, 1), 10.0, dtype=torch.float16)
    total, *_ = negative_focal_loss(logits, torch.full((100_000,), -1), torch.ones(100_000, dtype=torch.bool), 2)
    assert total.item() == pytest.approx(1e6, rel=1e-3)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_negative_focal_loss_equals_autograd(gamma):
    torch.manual_seed(0)
    labels = torch.randint(-2, 70, (5000,))
    valid_mask = torch.rand(5000) > 0.2
    is_target = one_hot(labels + 2, 72)[:, 2:]

    def compute_plain_loss(x):
        negatives = torchvision_focal_loss(x, torch.zeros_like(x), -1, gamma) * (1 - is_target) * valid_mask[:, None]
        return 3 * negatives.sum() + (x * is_target).sum(1).sin().sum()

    def compute_closed_form_loss(x):
        negatives, _, target_logits = negative_focal_loss(x, labels, valid_mask, gamma)
        return 3 * negatives + target_logits.sin().sum()

    torch.testing.assert_close(
        compute_value_and_gradient(compute_closed_form_loss, generate_logits(5000, 70)),
        compute_value_and_gradient(compute_plain_loss, generate_logits(5000, 70)),
    )


def test_quality_focal_loss_follows_its_formula():
    logits = generate_logits(30)
    targets = torch.linspace(0, 1, 30, dtype=torch.float64)
    entropy = binary_cross_entropy_with_logits(logits, targets, reduction="none")
    torch.testing.assert_close(
        quality_focal_loss(logits, targets, 2, "none"), entropy * (targets - logits.sigmoid()) ** 2
    )


def test_softmax_focal_loss_with_zero_gamma_is_cross_entropy():
    labels = torch.arange(40) % 5
    weight = torch.arange(1.0, 6, dtype=torch.float64)
    torch.testing.assert_close(
        compute_value_and_gradient(lambda x: softmax_focal_loss(x, labels, 0, weight), generate_logits(40, 5)),
        compute_value_and_gradient(lambda x: cross_entropy(x, labels, weight), generate_logits(40, 5)),
    )


@pytest.mark.parametrize(
    ("logits", "gamma", "expected"),
    [
        ([-5] * 9 + [5], 0, 0.000408516),
        ([-5] * 9 + [5], 2, 6.8147e-11),
        ([5] * 9 + [-5], 0, 12.19723),
        ([-5, -5, -5, -5, -5, 4, 4, -5, 4, 5], 0, 0.743798),
        ([-5, -5, -5, -5, -5, 4, 4, -5, 4, 5], 2, 0.204771),
    ],
)
def test_softmax_focal_loss_values(logits, gamma, expected):
    loss = softmax_focal_loss(torch.tensor([logits], dtype=torch.float64), torch.tensor([9]), gamma)
    assert loss.item() == pytest.approx(expected, rel=1e-5, abs=0)


def test_class_balanced_weights():
    assert class_balanced_weights([12000, 1600], 0.9999).tolist() == pytest.approx([0.349274, 1.650726], abs=1e-6)
    assert class_balanced_weights([0, 10]).isfinite().all()


def test_sigmoid_cross_entropy_value():
    logits = torch.tensor([0.7, 0.8], dtype=torch.float64).logit()
    assert sigmoid_focal_loss(logits, torch.tensor([1, 0]), 0, None).item() == pytest.approx(1.966113, abs=1e-6)


def test_inverse_frequency_weights():
    assert inverse_frequency_weights([300, 100]).tolist() == pytest.approx([0.5, 1.5])
    assert inverse_frequency_weights([400, 100], 0.5).tolist() == pytest.approx([2 / 3, 4 / 3])
    assert inverse_frequency_weights([0, 1, 2]).tolist() == pytest.approx([1.2, 1.2, 0.6])
    torch.testing.assert_close(class_balanced_weights([300, 100], 1 - 1e-9), inverse_frequency_weights([300, 100]))
    with pytest.raises(ValueError, match="at least 0"):
        inverse_frequency_weights([3, -1])


def test_per_class_alpha_and_weight():
    logits = generate_logits(20, 3)
    targets = (generate_logits(3, 20).T > 0).double()
    alphas = [0.1, 0.5, 0.9]
    weights = [1, 2, 3]
    columns = [weights[c] * torchvision_focal_loss(logits[:, c], targets[:, c], alphas[c], 2) for c in range(3)]
    torch.testing.assert_close(sigmoid_focal_loss(logits, targets, 2, alphas, "none", weights), torch.stack(columns, 1))
    torch.testing.assert_close(
        quality_focal_loss(logits, targets, 2, "sum", weights),
        sigmoid_focal_loss(logits, targets, 2, None, "sum", weights),
    )
    labels = torch.arange(20) % 3
    torch.testing.assert_close(
        softmax_focal_loss(logits, labels, 0, alpha=alphas, reduction="sum"),
        cross_entropy(logits, labels, torch.tensor(alphas, dtype=torch.float64), reduction="sum"),
    )
    for call in (
        lambda: sigmoid_focal_loss(logits, targets, 2, [0.5] * 4),
        lambda: softmax_focal_loss(logits, labels, 2, [1] * 4),
    ):
        with pytest.raises(ValueError, match="one number for each class"):
            call()


def test_softmax_over_two_classes_is_the_sigmoid_loss():
    logits = generate_logits(30, 2)
    labels = torch.arange(30) % 2
    torch.testing.assert_close(
        softmax_focal_loss(logits, labels, 1.5, alpha=0.25),
        torchvision_focal_loss(logits[:, 1] - logits[:, 0], labels.double(), 0.25, 1.5, "mean"),
    )


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_ignore_index_excludes_samples(reduction):
    labels = (torch.arange(24) % 5 - 1).view(4, 6)
    weight = torch.arange(1.0, 5, dtype=torch.float64)
    torch.testing.assert_close(
        softmax_focal_loss(generate_logits(4, 4, 6), labels, 0, weight, reduction, ignore_index=-1),
        cross_entropy(generate_logits(4, 4, 6), labels, weight, ignore_index=-1, reduction=reduction),
    )
    logits = generate_logits(9)
    targets = torch.tensor([0, 1, 255] * 3)
    for loss in (sigmoid_focal_loss, quality_focal_loss):
        actual = loss(logits, targets, reduction=reduction, ignore_index=255)
        expected = loss(logits[targets != 255], targets[targets != 255], reduction=reduction)
        torch.testing.assert_close(actual.sum(), expected.sum())
        assert loss(logits, torch.full((9,), -100), reduction=reduction).sum() == 0


LOSSES = {
    "sigmoid": (SigmoidFocalLoss(1.5, [0.2, 0.5, 0.7], "mean", [1, 2, 3]), torch.tensor([[0, 1, -100]] * 5)),
    "quality": (QualityFocalLoss(1.5, weight=[1, 2, 3]), torch.tensor([[0, 0.3, 1]] * 5)),
    "softmax": (SoftmaxFocalLoss(0.5, [1, 2, 3], alpha=0.4), torch.tensor([0, 1, 2, -100, 1])),
    "mining": (lambda x, y: HardExampleLoss(2)(sigmoid_focal_loss(x, y, 0, None, "none"), y), torch.eye(5, 3)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_modules_pass_gradcheck_compile_and_stay_finite(name):
    module, targets = LOSSES[name]
    assert torch.autograd.gradcheck(lambda x: module(x, targets), generate_logits(5, 3).requires_grad_())
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        *(
            compute_value_and_gradient(lambda x, loss=loss: loss(x, targets), generate_logits(5, 3))
            for loss in (compiled, module)
        )
    )
    for dtype in (torch.float16, torch.bfloat16):
        value, gradient = compute_value_and_gradient(
            lambda x: module(x, targets), (6e4 * generate_logits(5, 3).sign()).to(dtype)
        )
        assert value.dtype == torch.float32 and value.isfinite() and gradient.isfinite().all()


@given(st.integers(0, 99), st.sampled_from([0.5, 1, 3, 50]))
def test_hard_negatives_selects_hardest_negatives_of_each_row(seed, ratio):
    torch.manual_seed(seed)
    losses = torch.rand(3, 40)
    kinds = torch.randint(8, (3, 40))
    kinds[0][kinds[0] == 0] = 2  # a row with no positives
    kept = hard_negatives(losses, kinds == 0, ratio, 2, kinds == 1)
    for row in range(3):
        negatives = sorted((kinds[row] > 1).nonzero()[:, 0].tolist(), key=lambda column: -losses[row, column])
        expected_count = max(round(ratio * int((kinds[row] == 0).sum())), 2)
        assert kept[row].nonzero()[:, 0].tolist() == sorted(negatives[:expected_count])


def test_gamma_schedule_is_linear_and_clamped():
    assert [gamma_schedule(done, 4, 1) for done in (0, 0.5, 1, 2)] == [4, 2.5, 1, 1]


def test_negative_focal_loss_applies_weights_and_reports_hard_part():
    logits = generate_logits(200, 3)
    weight = torch.tensor([0.2, 1, 3])
    rows = (torch.full((200,), -1), torch.ones(200).bool())
    losses = torchvision_focal_loss(logits, torch.zeros_like(logits), -1, 2) * weight
    total, hard, _ = negative_focal_loss(logits, *rows, torch.tensor(2.0), weight)
    torch.testing.assert_close((total, hard), (losses.sum(), losses[logits.sigmoid() > 0.1].sum()))


@pytest.mark.parametrize("alpha", [2, -1, float("nan"), [0.5, 1.5], torch.tensor([-0.1, 0.5])])
def test_alpha_outside_unit_interval_is_rejected(alpha):
    logits = generate_logits(3, 2)
    for call in (
        lambda: sigmoid_focal_loss(logits, torch.zeros(3, 2), 0.25, alpha),
        lambda: softmax_focal_loss(logits, torch.tensor([0, 1, 1]), alpha=alpha),
        lambda: SigmoidFocalLoss(alpha=alpha),
        lambda: SoftmaxFocalLoss(alpha=alpha),
    ):
        with pytest.raises(ValueError, match="alpha must be from 0 to 1"):
            call()


def test_alpha_on_device_is_not_read_back():
    """Meta tensors have no values, so reading one raises an error."""
    logits = torch.empty(3, 2, device="meta")
    assert SigmoidFocalLoss(alpha=[0.2, 0.4]).to("meta")(logits, logits).is_meta
