from dataclasses import replace

import numpy as np
import pytest
import torch

import retina
from retina.data.annotations.image_hashes import decode_image_hashes
from retina.model.head import HeadOutputs
from retina.model.serialization import encode_model, read_spec
from retina.runtime.errors import InputError
from retina.structures.boxes import box_iou
from retina.training.distillation import Distiller, load_teacher
from tests.helpers import build_tiny_model, have_same_weights, write_file
from tests.model.architectures import NANO_ARCHITECTURE

IMAGES = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (2, 128, 160, 3), np.uint8))


def build_confident_model(**arguments):
    model = build_tiny_model(**arguments)
    for head in (model.classification_head, model.regression_head):
        head.output.weight.data.normal_(0, 0.1)
    model.classification_head.output.bias.data.zero_()
    return model


def build_distiller(teacher, student, scale=1.0):
    return Distiller(teacher, student.spec, scale, gamma=0, weight=1, precision="fp32")


@pytest.mark.parametrize("softmax", [False, True])
def test_distiller_has_no_class_gradient_and_exact_boxes_for_copy_of_teacher(softmax):
    model = build_confident_model(**NANO_ARCHITECTURE)
    model.spec = replace(model.spec, decoding=replace(model.spec.decoding, softmax=softmax))
    distiller = build_distiller(model, model)
    anchors = model.get_anchors((128, 160))
    outputs = model(model.normalize(IMAGES))
    _, target_boxes = distiller.predict_targets(IMAGES, anchors)
    expected_boxes = model.box_coder.decode(outputs.box_regression, anchors.boxes)
    torch.testing.assert_close(target_boxes, expected_boxes, rtol=0, atol=1e-2)

    for logit_shift, has_gradient in [(0, False), (1, True)]:
        shifted_outputs = outputs._replace(class_logits=outputs.class_logits + logit_shift)
        loss = distiller(IMAGES, shifted_outputs, anchors)["distillation"]
        [gradient] = torch.autograd.grad(loss, shifted_outputs.class_logits)
        assert (gradient.abs().max() > 1e-4) == has_gradient


@pytest.mark.parametrize(("scale", "teacher_level", "student_level"), [(1, 0, 0), (2, 2, 1), (0.5, 0, 1), (1, 4, 2)])
def test_distiller_maps_class_position_and_box_between_unlike_models(monkeypatch, scale, teacher_level, student_level):
    teacher = build_tiny_model(names=("extra", "b", "a"), anchors=((4, 6), (0.5, 1, 2)))
    student = build_tiny_model(names=("a", "b"), max_level=5, **NANO_ARCHITECTURE)
    distiller = build_distiller(teacher, student, scale)
    teacher_anchors = teacher.get_anchors((int(128 * scale), 32 * int(np.ceil(5 * scale))))
    # The teacher detects class "a" with one anchor of the second image.
    location = teacher_anchors.grid_sizes[teacher_level][1] + 1 if teacher_level < 4 else 0
    anchor_index = teacher_anchors.level_starts[teacher_level] + 6 * location + 4
    logits = torch.full((2, len(teacher_anchors.boxes), 3), -4.0)
    logits[1, anchor_index, 2] = 2
    monkeypatch.setattr(distiller.teacher, "forward", lambda _: HeadOutputs(logits, torch.zeros(*logits.shape[:2], 4)))

    anchors = student.get_anchors((128, 160))
    scores, boxes = distiller.predict_targets(IMAGES, anchors)
    expected_box = teacher_anchors.boxes[anchor_index] / scale
    expected_center = (expected_box[:2] + expected_box[2:]) / 2
    half_stride = teacher_anchors.strides[teacher_level][0] / scale / 2
    start, end = anchors.level_starts[student_level : student_level + 2]
    centers = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    is_in_cell = ((centers - expected_center).abs() < half_stride).all(1)[start:end]
    level_scores = scores[1, start:end]
    assert is_in_cell.any() and not scores[0].any() and not scores[..., 1].any()
    torch.testing.assert_close(level_scores[:, 0], is_in_cell * torch.tensor(2.0).sigmoid())
    assert (boxes[1, start:end][is_in_cell] - expected_box).abs().max() < 1e-3


def test_distillation_loss_alone_moves_predictions_to_teacher():
    teacher = build_confident_model(head_norm="none", max_level=5)
    student = build_tiny_model(max_level=5, **NANO_ARCHITECTURE)
    distiller = build_distiller(teacher, student)
    images = IMAGES[:1, :64, :64]
    anchors = student.get_anchors((64, 64))
    outputs = HeadOutputs(*(tensor.detach().requires_grad_() for tensor in student(student.normalize(images))))
    optimizer = torch.optim.Adam(outputs, lr=0.2)
    for _ in range(60):
        optimizer.zero_grad()
        distiller(images, outputs, anchors)["distillation"].backward()
        optimizer.step()
    teacher_outputs = teacher(teacher.normalize(images))
    teacher_boxes = teacher.box_coder.decode(teacher_outputs.box_regression, anchors.boxes)
    assert box_iou(student.box_coder.decode(outputs.box_regression, anchors.boxes), teacher_boxes).min() > 0.85
    assert (outputs.class_logits.sigmoid() - teacher_outputs.class_logits.sigmoid()).abs().max() < 0.05


def test_load_teacher_names_missing_classes(tmp_path):
    path = write_file(tmp_path / "teacher.safetensors", encode_model(build_tiny_model(names=("cat", "dog"))))
    assert load_teacher(str(path), ["dog"]).spec.class_names == ["cat", "dog"]
    with pytest.raises(InputError, match=r"(?s)model.teacher.*lacks.*bird"):
        load_teacher(str(path), ["dog", "bird"])


def test_teacher_changes_weights_and_its_loss_is_reported(tiny_run, trained, tmp_path):
    events = []
    settings = [*tiny_run, "input.size=96", "train.steps=2"]
    student = retina.train(*settings, f"model.teacher={trained.model}", callback=events.append)
    baseline = retina.train(*settings, f"out={tmp_path / 'baseline'}")
    distillation_losses = [event.losses["distillation"] for event in events if hasattr(event, "losses")]
    assert len(distillation_losses) == 2 and min(distillation_losses) > 0
    assert not have_same_weights(student.model, baseline.model)


def test_student_inherits_training_images_of_teacher(tiny_run, trained, shapes):
    swapped_splits = [f"data.train={shapes / 'val.json'}", f"data.val={shapes / 'train.json'}"]
    student = retina.train(*tiny_run, *swapped_splits, "train.steps=1", f"model.teacher={trained.model}")
    assert len(decode_image_hashes(read_spec(student.model).training_image_hashes)) == 16 + 3
    assert student.provenance.training_set
