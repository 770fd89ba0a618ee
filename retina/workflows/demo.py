"""`retina demo`."""

from pathlib import Path

from retina.data.synthetic import write_shapes
from retina.runtime.console import log_info
from retina.runtime.errors import InputError
from retina.runtime.files import PathLike
from retina.training.run_directory import check_output_directory
from retina.workflows.evaluate import EvalResult, evaluate
from retina.workflows.predict import predict
from retina.workflows.train import train

_TRAIN_IMAGE_COUNT = 200
_VAL_IMAGE_COUNT = 50
_TRAIN_SETTINGS = {"steps": 250, "minutes": 1.7, "validations": 3}  # whichever limit comes first


def demo(out: PathLike = "runs/demo", *overrides: str, overwrite: bool = False) -> EvalResult:
    """Draws a small imbalanced dataset, then trains, evaluates and predicts on it.

    Args:
        out: The directory for all outputs.
        overrides: Training settings, as `KEY=VALUE` strings.
        overwrite: Whether an earlier demo, or other files at the output paths, may be replaced.
    """
    directory = Path(out)
    data_directory = directory / "data"
    check_output_directory(directory, resume=False, overwrite=overwrite)
    for name in ("eval", "predict"):  # their commands would refuse only after the training
        if (directory / name).exists() and not overwrite:
            raise InputError(f"{directory / name}: exists already. Choose another --out, or pass --overwrite.")

    log_info(f"Drawing {_TRAIN_IMAGE_COUNT + _VAL_IMAGE_COUNT} images of shapes in {data_directory}.")
    train_path = write_shapes(data_directory, "train", _TRAIN_IMAGE_COUNT, seed=1, overwrite=overwrite)
    val_path = write_shapes(data_directory, "val", _VAL_IMAGE_COUNT, seed=2, overwrite=overwrite)
    data = {"train": train_path, "val": val_path}
    settings = {"extends": "fast", "out": directory, "data": data, "train": _TRAIN_SETTINGS}
    model_path = train(settings, *overrides, overwrite=overwrite).model
    result = evaluate(model_path, data=val_path, out=directory / "eval", overwrite=overwrite)
    predict(model_path, data_directory / "val", out=directory / "predict", overwrite=overwrite)
    return result
