import numpy as np
import pytest
import torch

from retina.runtime.distributed import DistributedContext
from retina.training.loss_buffer import DivergenceError, LossBuffer, PendingStep


def append_step(buffer, step, box_loss):
    losses = {"positives": torch.tensor(float(step)), "box": torch.tensor(box_loss)}
    return buffer.append(PendingStep(step, 1, 0.0, 0.0, 0.1, losses, [step]))


@pytest.fixture
def gpu_buffer():
    return LossBuffer(np.array([f"{index}.jpg" for index in range(40)]), DistributedContext(), torch.device("cuda"))


def test_losses_of_a_gpu_arrive_in_order_one_transfer_late(gpu_buffer):
    events_by_step = {step: append_step(gpu_buffer, step, 0.5) for step in range(1, 36)}
    assert {step: len(events) for step, events in events_by_step.items() if events} == {20: 10, 30: 10}
    events = events_by_step[20] + events_by_step[30] + gpu_buffer.flush()
    assert [event.losses for event in events] == [{"class": step, "box": 0.5} for step in range(1, 36)]


def test_late_non_finite_loss_names_its_own_step_and_images(gpu_buffer):
    with pytest.raises(DivergenceError, match="box loss is not finite at step 7, on these images:\n  7.jpg\n"):
        for step in range(1, 21):
            append_step(gpu_buffer, step, 0.5 if step < 7 else torch.nan)
