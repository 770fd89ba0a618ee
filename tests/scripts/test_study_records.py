from types import SimpleNamespace

import pytest

import retina
from retina.runtime.errors import Interrupted
from retina.training.loss_buffer import DivergenceError
from scripts.studies.records import format_variant_name, open_records


@pytest.fixture
def outcomes(monkeypatch):
    """A queue with the AP or the exception of each call of `retina.train`."""
    queue = []

    def train(*_):
        outcome = queue.pop(0)
        if isinstance(outcome, Exception):
            raise outcome
        return SimpleNamespace(metrics={"AP": outcome, "AP50": 1}, history=[(60, outcome)])

    monkeypatch.setitem(vars(retina), "train", train)
    return queue


def train_two_seeds(directory, settings=(), overwrite=False):
    with open_records(directory / "study.json", overwrite) as records:
        return records.train_seeds(directory / "train.json", directory / "val.json", settings, seed_count=2)


def test_interrupted_study_resumes_at_interrupted_run(outcomes, tmp_path):
    outcomes += [0.1, Interrupted("stopped"), 0.2]
    with pytest.raises(Interrupted):
        train_two_seeds(tmp_path)
    for _ in range(3):
        assert [run["ap"] for run in train_two_seeds(tmp_path)] == [0.1, 0.2]


def test_other_settings_and_overwrite_train_again(outcomes, tmp_path):
    outcomes += [0.1, 0.2, 0.3, 0.4, 0.5, 0.6]
    train_two_seeds(tmp_path)
    assert train_two_seeds(tmp_path, ["loss.gamma=0"])[0]["ap"] == 0.3
    assert train_two_seeds(tmp_path, overwrite=True)[0]["ap"] == 0.5


def test_diverged_run_is_counted_in_variant_name(outcomes, tmp_path):
    outcomes += [0.1, DivergenceError("the loss is not finite")]
    assert format_variant_name("Focal", train_two_seeds(tmp_path)) == "Focal (1 diverged)"


def test_foreign_results_file_is_refused_before_training(outcomes, tmp_path):
    (tmp_path / "study.json").write_text("{}")
    with pytest.raises(retina.InputError, match="--overwrite"):
        train_two_seeds(tmp_path)
