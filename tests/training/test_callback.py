import pytest

import retina
from retina.training.checkpoint import load_checkpoint
from retina.training.events import StepCompleted, ValidationCompleted


def test_callback_gets_each_event_once(tiny_run):
    events = []
    result = retina.train(*tiny_run, "train.steps=4", "train.validations=2", callback=events.append)
    assert list(map(type, events)) == [StepCompleted, StepCompleted, ValidationCompleted] * 2
    assert [event.step for event in events] == [1, 2, 2, 3, 4, 4]
    assert events[-1].metrics["AP"] == result.history[-1][1] and "array" not in repr(events[-1])


def test_callback_that_raises_stops_the_run_with_a_checkpoint(tiny_run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        retina.train(*tiny_run, "train.steps=4", callback=lambda event: 1 / (event.step - 2))
    assert load_checkpoint(tmp_path / "run")["train_state"]["step"] == 2
    with pytest.raises(retina.InputError, match="not callable"):
        retina.train(*tiny_run, resume=True, callback=[print])
