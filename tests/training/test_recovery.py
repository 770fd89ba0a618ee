"""Runs that signals, dead workers, lost files and full disks interrupt."""

import errno
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
import torch

import retina
from retina.inference.detector import Detector
from retina.runtime.errors import Interrupted
from retina.runtime.output_writer import open_output_directory
from retina.training.checkpoint import Checkpointer, load_checkpoint
from retina.training.step import TrainStep
from tests.helpers import ROOT, TINY_SETTINGS, have_same_weights, write_file
from tests.processes import is_running, run_ranks, start_command, wait_until

SETTINGS = [*TINY_SETTINGS, "train.steps=20", "train.validations=2", "data.workers=2"]


@pytest.fixture
def data_directory(shapes, tmp_path):
    """A copy of the dataset, which a test may damage."""
    return shutil.copytree(shapes, tmp_path / "data")


@pytest.fixture
def arguments(data_directory, tmp_path):
    return [*SETTINGS, f"data.train={data_directory}", f"out={tmp_path / 'run'}"]


@pytest.fixture(scope="module")
def unbroken(shapes, tmp_path_factory):
    return retina.train(*SETTINGS, "data.workers=0", f"data.train={shapes}", f"out={tmp_path_factory.mktemp('run')}")


def read_state(directory):
    return load_checkpoint(directory)["train_state"]


def assert_same_run(actual, expected):
    for key in ("step", "validation_count", "validations_since_best", "best_metrics", "thresholds"):
        assert read_state(actual.out)[key] == read_state(expected.out)[key]
    assert have_same_weights(actual.model, expected.model)
    assert have_same_weights(actual.out / "last.safetensors", expected.out / "last.safetensors")


def call_before_step(monkeypatch, step, function):
    """Calls `function` once, before the step with this index."""
    take_step = TrainStep.__call__
    pending_steps = [step]

    def take_patched_step(train_step, micro_batches, index, *arguments):
        if index in pending_steps:
            pending_steps.clear()
            function()
        return take_step(train_step, micro_batches, index, *arguments)

    monkeypatch.setattr(TrainStep, "__call__", take_patched_step)


def test_signals_to_the_process_group_and_kill_resume_to_the_same_weights(arguments, unbroken, tmp_path):
    last_model = tmp_path / "run/last.safetensors"
    log_path = tmp_path / "log"
    for signal_numbers in ([signal.SIGTERM, signal.SIGTERM], [signal.SIGINT], [signal.SIGKILL]):
        last_model.unlink(missing_ok=True)
        process = start_command(["train", *arguments, "train.save_minutes=0", "--resume"], log_path)
        wait_until(last_model.exists)
        workers = psutil.Process(process.pid).children()
        for signal_number in signal_numbers:
            send_signal = os.kill if signal_number == signal.SIGKILL else os.killpg
            send_signal(process.pid, signal_number)
            time.sleep(0.005)
        process.join()
        log = log_path.read_text()
        assert (process.exitcode, "--resume" in log) == (
            (-9, False) if signal_number == signal.SIGKILL else (130, True)
        )
        assert len(workers) == 2 and "Traceback" not in log
        wait_until(lambda: not any(map(is_running, workers)))  # noqa: B023
    assert 0 < read_state(tmp_path / "run")["step"] < 20
    assert_same_run(retina.train(*arguments, resume=True), unbroken)


def test_sigterm_during_validation_saves_at_once(arguments, unbroken, tmp_path, monkeypatch):
    detect = Detector.detect
    calls = []

    def detect_and_signal(*detect_arguments):
        calls.append(signal.raise_signal(signal.SIGTERM))
        return detect(*detect_arguments)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(Detector, "detect", detect_and_signal)
        retina.train(*arguments)
    state = read_state(tmp_path / "run")
    assert (state["step"], state["validation_count"], len(calls)) == (10, 0, 1)
    assert_same_run(retina.train(*arguments, resume=True), unbroken)


def test_killed_worker_ends_the_run_with_a_checkpoint(cli, arguments, unbroken, tmp_path, monkeypatch):
    call_before_step(monkeypatch, 2, lambda: multiprocessing.active_children()[0].kill())
    status, output = cli("train", *arguments)
    assert status == 3 and "a loader worker died with exit code -9" in output
    assert read_state(tmp_path / "run")["step"] > 2 and not multiprocessing.active_children()
    assert_same_run(retina.train(*arguments, resume=True), unbroken)


def test_failed_allocation_ends_the_run_with_a_checkpoint(cli, arguments, tmp_path, monkeypatch):
    call_before_step(monkeypatch, 3, lambda: torch.empty(1 << 60, dtype=torch.uint8))
    status, output = cli("train", *arguments)
    assert status == 3 and "out of memory" in output and "train.micro_batch" in output
    assert read_state(tmp_path / "run")["step"] == 3


def test_vanished_validation_image_ends_the_run_until_it_is_restored(cli, arguments, unbroken, tmp_path, monkeypatch):
    image_path = tmp_path / "data/val/0002.jpg"
    call_before_step(monkeypatch, 12, lambda: image_path.rename(tmp_path / "moved"))
    status, output = cli("train", *arguments)
    assert status == 3 and "val/0002.jpg" in output
    state = read_state(tmp_path / "run")
    assert (state["step"], state["finished"], len(state["history"])) == (20, False, 1)
    (tmp_path / "moved").rename(image_path)
    assert_same_run(retina.train(*arguments, resume=True), unbroken)


def test_image_damaged_before_a_resume_is_named(cli, arguments, data_directory, monkeypatch):
    call_before_step(monkeypatch, 1, partial(signal.raise_signal, signal.SIGTERM))
    assert cli("train", *arguments)[0] == 130
    write_file(data_directory / "train/0003.jpg", "no image")
    status, output = cli("train", *arguments, "--resume")
    assert status == 1 and "train/0003.jpg" in output and "started with other" not in output


@pytest.mark.parametrize(("precision", "writes_in_background"), [("fp32", True), ("fp16", False)])
def test_disk_that_fills_during_any_save_loses_nothing(
    tiny_run, tmp_path, monkeypatch, precision, writes_in_background
):
    arguments = [*tiny_run, "train.validations=2", "train.save_minutes=0", f"train.precision={precision}"]
    arguments += ["train.batch_size=2", "augment.crop=64"]
    expected = retina.train(*arguments, f"out={tmp_path / 'unbroken'}")
    if writes_in_background:  # as on a GPU
        monkeypatch.setattr("retina.training.run.Checkpointer", lambda *fields, **_: Checkpointer(*fields, True))
    remaining_writes = 0

    def sync_or_fail(_):
        nonlocal remaining_writes
        remaining_writes -= 1
        if remaining_writes < 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", sync_or_fail)
    for attempt in range(30):
        remaining_writes = 2 + attempt
        try:
            resumed = retina.train(*arguments, resume=True)
            break
        except retina.RunError as error:
            assert "No space left" in str(error)
    assert attempt > 4 and not list(resumed.out.glob(".*.partial*"))
    assert_same_run(resumed, expected)


def test_all_remedies_resume_exactly(tiny_run, tmp_path, monkeypatch):
    arguments = [*tiny_run, "balance.sampling=over", "balance.threshold=1", "balance.weights=effective"]
    arguments += ["loss.kind=softmax", "loss.gamma=4", "loss.gamma_end=1", "loss.hard_negatives=20", "train.steps=8"]
    expected = retina.train(*arguments, f"out={tmp_path / 'unbroken'}")
    call_before_step(monkeypatch, 4, partial(signal.raise_signal, signal.SIGTERM))
    with pytest.raises(Interrupted):
        retina.train(*arguments)
    assert_same_run(retina.train(*arguments, resume=True), expected)


def train_and_signal_rank_one(arguments, stop_step):
    if os.environ["RANK"] == "1":
        call_before_step(pytest.MonkeyPatch(), stop_step, partial(signal.raise_signal, signal.SIGTERM))
    return retina.train(*arguments, resume=True)


def test_signal_to_one_of_two_processes_stops_both_and_resumes_exactly(tiny_run, tmp_path):
    arguments = [*tiny_run, "train.steps=6", "train.validations=2", "data.workers=1"]
    expected, _ = run_ranks(partial(train_and_signal_rank_one, [*arguments, f"out={tmp_path / 'unbroken'}"], None), 2)
    assert list(map(type, run_ranks(partial(train_and_signal_rank_one, arguments, 3), 2))) == [Interrupted] * 2
    assert read_state(tmp_path / "run")["step"] == 4
    resumed, _ = run_ranks(partial(train_and_signal_rank_one, arguments, None), 2)
    assert resumed.metrics["images"] == 3
    assert_same_run(resumed, expected)


def test_script_without_main_guard_trains_with_workers_under_torchrun(tiny_run, tmp_path):
    script = write_file(tmp_path / "script.py", "import retina, sys; print('best:', retina.train(*sys.argv[1:]).model)")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", script, *tiny_run, "data.workers=2"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert result.returncode == 0, result.stderr
    assert "on 2 x cpu" in result.stderr and result.stdout.count("best:") == 2


def test_directory_takes_one_run_at_a_time(tiny_run, tmp_path, monkeypatch):
    monkeypatch.setattr("retina.runtime.output_writer._LOCK_TIMEOUT_SECONDS", 0)
    with (
        open_output_directory(tmp_path / "run", "train", []),
        pytest.raises(retina.InputError, match="another command"),
    ):
        retina.train(*tiny_run)


def test_newer_or_damaged_checkpoint_is_refused(unbroken, tmp_path):
    content = (unbroken.out / "state.pt").read_bytes()
    bias = load_checkpoint(unbroken.out)["train_step"]["model"]["regression_head.output.bias"]
    flipped_bit = bytearray(content)
    flipped_bit[content.index(bias.numpy().tobytes())] ^= 1
    for damaged_content in (content[:100], bytes(flipped_bit)):
        write_file(tmp_path / "state.pt", damaged_content)
        with pytest.raises(retina.InputError, match="state.pt: damaged"):
            load_checkpoint(tmp_path)
    torch.save({"format_version": 99}, tmp_path / "state.pt")
    with pytest.raises(retina.InputError, match="newer retina"):
        load_checkpoint(tmp_path)
