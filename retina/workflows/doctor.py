"""`retina doctor`."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from retina.diagnostics.environment import describe_environment
from retina.diagnostics.inference_check import check_inference
from retina.diagnostics.training_checks import (
    check_augmentation,
    check_gradients,
    check_graphs,
    check_training,
    check_update,
)
from retina.diagnostics.trial_run import TrialRun
from retina.runtime.devices import choose_device
from retina.runtime.distributed import join_process_group
from retina.runtime.errors import RetinaError, summarize_error


@dataclass(frozen=True)
class CheckResult:
    name: str
    passed: bool
    detail: str  # what was measured, or the cause of the failure


@dataclass(frozen=True)
class DoctorResult:
    environment: dict[str, str]  # the versions and the hardware
    checks: list[CheckResult]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)


def doctor(device: str = "auto") -> DoctorResult:
    """Trains and predicts for a few seconds, and compares each fast path with the plain computation on the CPU.

    Args:
        device: `auto`, `cpu`, `mps`, `cuda` or `cuda:N`.
    """
    torch_device = choose_device(device)
    environment = describe_environment(torch_device)
    with tempfile.TemporaryDirectory(prefix="retina-") as directory, join_process_group(torch_device):
        try:
            run = TrialRun(Path(directory), torch_device)
        except Exception as error:  # the cause is the result
            return DoctorResult(environment, [_describe_failure("setup", error)])
        return DoctorResult(environment, [_run_check(name, check, run) for name, check in _list_checks(run).items()])


def _list_checks(run: TrialRun) -> dict[str, Callable[[TrialRun], str]]:
    """Those that apply to the run's device. The others need the weights that the first one trains."""
    checks = {"training": check_training, "gradients": check_gradients}
    if run.device.type != "cpu" or run.plan.config.train.cuda_graph:
        checks["weight update"] = check_update
    if run.pipeline.device_loader:
        checks["augmentation"] = check_augmentation
    if run.plan.config.train.cuda_graph:
        checks["training graphs"] = check_graphs
    return checks | {"inference": check_inference}


def _run_check(name: str, check: Callable[[TrialRun], str], run: TrialRun) -> CheckResult:
    try:
        return CheckResult(name, True, check(run))
    except Exception as error:  # the cause is the result, and the other checks may still pass
        return _describe_failure(name, error)


def _describe_failure(name: str, error: Exception) -> CheckResult:
    cause = str(error) if isinstance(error, RetinaError) else f"{type(error).__name__}: {summarize_error(error)}"
    return CheckResult(name, False, cause)
