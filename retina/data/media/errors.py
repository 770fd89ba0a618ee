"""The error of one image or video, and the translation of the decoders' exceptions into it."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from retina.runtime.errors import InputError, summarize_error


class ImageError(InputError):
    """One image or video cannot be used. Work on the others can continue."""

    def __init__(self, file: str, reason: str, kind: str = "broken_image") -> None:
        super().__init__(file, reason, kind)
        self.file = file
        self.reason = reason
        self.kind = kind

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


@contextmanager
def translate_decoder_errors(name: str) -> Iterator[None]:
    """Raises any exception as an `ImageError` of the file `name`, which blames the content only if it is the cause."""
    try:
        yield
    except ImageError:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise ImageError(name, "no such image. Check the path.", "missing_image") from None
    except MemoryError:
        raise ImageError(name, "ran out of memory while decoding. Free some memory.", "unreadable_image") from None
    except ImportError as error:
        raise ImageError(name, f"its decoder is not installed ({error}).", "unreadable_image") from None
    except Exception as error:  # decoders raise many types for corrupt data
        # EINVAL comes from a seek to a corrupt offset.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise ImageError(name, f"cannot be read ({error.strerror}).", "unreadable_image") from None
        raise ImageError(name, f"cannot be decoded ({summarize_error(error)}). Replace the file.") from None


def open_regular_file(path: str) -> BinaryIO:
    """Opens `path` for reading, unless it is a directory, or a pipe or device that could block."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise ImageError(path, "is not a regular file. Check the path.", "missing_image")
    return open(path, "rb")
