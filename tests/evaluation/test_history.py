import re

import numpy as np
import pytest

from retina.evaluation.provenance import Provenance
from retina.evaluation.report.history import TrainingHistory, record_losses
from retina.evaluation.report.page import render_report
from tests.evaluation.helpers import load_evaluation
from tests.helpers import generate_ground_truth, generate_noisy_detections


def build_history(aps):
    losses = []
    for step in range(1, 100 * len(aps) + 1):
        record_losses(losses, step, {"class": 10 / step, "box": 0.5})
    return TrainingHistory(losses, [(100 * number, ap, 1.5 * ap) for number, ap in enumerate(aps, 1)])


def test_record_losses_keeps_bounded_means_of_every_step():
    points = []
    for step in range(1, 1235):
        record_losses(points, step, {"class": step, "box": 1})
    last_steps, counts, class_losses, box_losses = np.array(points).T
    assert len(points) <= 200
    np.testing.assert_array_equal(last_steps, counts.cumsum())
    np.testing.assert_allclose(class_losses, last_steps - (counts - 1) / 2)
    assert (last_steps[-1], set(counts[:-1]), set(box_losses)) == (1234, {8}, {1})


@pytest.mark.parametrize(
    ("aps", "is_rising"),
    [
        ([0.1, 0.2, 0.28, 0.33], True),
        ([0.2, 0.4], True),
        ([0.4, 0.5, 0.503, 0.505], False),
        ([0.1, 0.2, 0.4, 0.3], False),
        ([0.3], False),
    ],
)
def test_first_advice_is_to_train_longer_while_ap_rises(aps, is_rising, tmp_path):
    coco = generate_ground_truth(3, 0)
    evaluation = load_evaluation(tmp_path, coco, generate_noisy_detections(coco, 0))
    page = render_report(evaluation, Provenance("model", "data"), history=build_history(aps))
    first_action = re.search(r"<li><a [^>]*>(.*?)</a>", page, re.DOTALL)[1]
    assert ("Train longer" in first_action) == is_rising
    point_counts = [len(points.split()) for points in re.findall(r'<polyline points="(.*?)"', page)]
    assert point_counts[2:] == [len(aps), len(aps)]
    assert min(point_counts[:2]) >= 100


def test_report_of_training_has_curves_of_its_run(trained):
    page = trained.report.read_text(encoding="utf-8")
    point_counts = [len(points.split()) for points in re.findall(r'<polyline points="(.*?)"', page)]
    assert point_counts == [120, 120, len(trained.history), len(trained.history)]
