"""The files of a run. This module imports no torch, so that an occupied directory is refused at once."""

import os
from pathlib import Path

from retina.runtime.errors import InputError

BEST_MODEL_NAME = "best.safetensors"
LAST_MODEL_NAME = "last.safetensors"
STATE_NAME = "state.pt"
CONFIG_NAME = "config.yaml"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"


def check_output_directory(directory: Path, resume: bool, overwrite: bool) -> None:
    """Refuses to start a run over another one. The output writer checks for all other files."""
    if overwrite or (resume and os.path.exists(directory / STATE_NAME)):
        return
    for name in (BEST_MODEL_NAME, LAST_MODEL_NAME, STATE_NAME):
        if os.path.exists(directory / name):
            advice = f"It has no {STATE_NAME} to resume from." if resume else "Continue it with --resume."
            raise InputError(
                f"{directory}: already holds a run ({name}). {advice} "
                "To start a new one, choose another out=..., or pass --overwrite."
            )
