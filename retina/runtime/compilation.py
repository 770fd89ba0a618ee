"""Whether `torch.compile` works on this machine."""

import torch

from retina.runtime.console import log_warning, suppress_library_logs
from retina.runtime.errors import summarize_error


def check_compiler(device: torch.device) -> bool:
    """Compiles a trivial function, and warns if that fails, as it does without a C compiler or `Python.h`."""
    try:
        with suppress_library_logs("torch._dynamo"):
            torch.compile(lambda tensor: tensor + 1)(torch.zeros(8, device=device))
    except Exception as error:  # each stage of the compiler has its own error types
        warn_of_compiler_failure(error)
        return False
    return True


def warn_of_compiler_failure(error: Exception) -> None:
    log_warning(
        f"torch.compile failed, so training runs in eager mode ({summarize_error(error)}). "
        "It needs a C compiler and Python's development headers (Python.h)."
    )
