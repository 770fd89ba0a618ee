"""The training step with the layers, the assigner and the losses of the preset `nano`."""

import copy

import pytest
import torch

import retina
from retina.training.batch_norms import list_training_batch_norms
from retina.training.distillation import Distiller
from tests.helpers import build_tiny_model
from tests.model.architectures import NANO_ARCHITECTURE
from tests.training.steps import build_train_step, generate_batch

NANO_SETTINGS = ["matching.kind=task_aligned", "loss.gamma=0"]


@pytest.mark.parametrize("backbone_norm", ["frozen", "live"])
def test_ema_model_has_batch_norm_statistics_of_its_own_weights(backbone_norm):
    """Stale statistics leave the training loss normal, and make only the validation collapse."""
    settings = [*NANO_SETTINGS, f"model.backbone_norm={backbone_norm}", "train.lr=0.001"]
    train_step = build_train_step(*settings, max_level=5, **NANO_ARCHITECTURE)
    for norm in list_training_batch_norms(train_step.accumulator._training_model):
        norm.momentum = 0.5  # so that the statistics converge in a few steps
    batch = generate_batch(3, 5)
    for step in range(20):
        train_step([batch], step, 1.0)
    ema_model = train_step.get_ema_model()
    batch_statistics_model = copy.deepcopy(train_step.model)
    batch_statistics_model.load_state_dict(ema_model.state_dict())
    with torch.no_grad():
        images = ema_model.normalize(batch.images)
        actual = ema_model(images).class_logits
        expected = batch_statistics_model(images).class_logits
    assert (actual - expected).std() < 0.3 * expected.std()


def test_graph_replay_with_teacher_equals_eager_step(graph_device):
    teacher = build_tiny_model(max_level=5, depth=1).to(graph_device)
    teacher.classification_head.output.bias.data.fill_(-1)
    losses = []
    for cuda_graph in (False, True):
        settings = [*NANO_SETTINGS, f"train.cuda_graph={cuda_graph}", "train.lr=0.01"]
        train_step = build_train_step(*settings, device=graph_device, max_level=5, **NANO_ARCHITECTURE)
        distiller = Distiller(teacher, train_step.model.spec, 0.75, gamma=0, weight=1, precision="fp32")
        distiller.teacher = teacher  # dense and without oneDNN, as on a GPU
        train_step.accumulator.distiller = distiller
        for step, box_counts in enumerate([(3, 0), (2, 5), (0, 0), (4, 1), (1, 2), (6, 3)]):
            step_losses = train_step([generate_batch(*box_counts)], step, 1.0)
        losses.append(step_losses)
    assert train_step.accumulator.runner.failure is None and train_step.accumulator.runner.replay_count >= 2
    assert losses[0]["distillation"] > 0 and losses[0]["box"] > 0
    torch.testing.assert_close(losses[1], losses[0], rtol=0.02, atol=1e-3)


def test_nano_preset_learns_shapes_and_exports_to_onnx(tiny_run, shapes, tmp_path):
    result = retina.train("nano", *tiny_run, "train.steps=60", "train.lr=0.01")
    assert result.metrics["AP50"] > 0.15
    exported_path = retina.export(result.model, tmp_path / "model.onnx").path
    exported_metrics = retina.evaluate(exported_path, data=shapes / "val.json").metrics
    assert exported_metrics["AP"] == pytest.approx(result.metrics["AP"], abs=0.005)
