"""The status of an optimization that checks itself, and turns itself off if it fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from retina.runtime.console import log_warning
from retina.runtime.errors import summarize_error


@dataclass
class FastPath:
    description: str
    call_count: int = 0  # of the calls that it served
    is_verified: bool = False  # whether it has agreed with the plain computation
    failure: str | None = None  # why it was turned off

    @property
    def enabled(self) -> bool:
        return self.failure is None

    @contextmanager
    def disable_on_error(self) -> Iterator[None]:
        """Suppresses a `RuntimeError`, and turns the fast path off with a warning."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self.failure = summarize_error(error)
            log_warning(f"{self.description} failed, so the plain computation replaces it ({self.failure}).")
