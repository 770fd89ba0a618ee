"""A fast RetinaNet. Importing the package loads no torch: each name below is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from retina.runtime.errors import InputError, RunError

if TYPE_CHECKING:
    from retina.inference.detector import Detector
    from retina.inference.loading import load
    from retina.structures.detections import Detections
    from retina.workflows.check import check
    from retina.workflows.compare import compare
    from retina.workflows.demo import demo
    from retina.workflows.doctor import doctor
    from retina.workflows.evaluate import evaluate
    from retina.workflows.export import export
    from retina.workflows.fit_thresholds import fit_thresholds
    from retina.workflows.import_weights import import_weights
    from retina.workflows.info import info
    from retina.workflows.merge import merge
    from retina.workflows.predict import predict
    from retina.workflows.split import split
    from retina.workflows.train import train

__version__ = "0.4.0"
__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "RunError",
    "check",
    "compare",
    "demo",
    "doctor",
    "evaluate",
    "export",
    "fit_thresholds",
    "import_weights",
    "info",
    "load",
    "merge",
    "predict",
    "split",
    "train",
]


_MODULE_BY_NAME = {"Detections": "structures.detections", "Detector": "inference.detector", "load": "inference.loading"}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'retina' has no attribute {name!r}")
    module = _MODULE_BY_NAME.get(name, f"workflows.{name}")
    return getattr(import_module(f"retina.{module}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
