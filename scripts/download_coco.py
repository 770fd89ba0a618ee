"""Downloads and extracts COCO 2017 (20 GB). Run it again to resume an interrupted download."""

import argparse
import http.client
import shutil
import sys
import time
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

# The path-style URL of COCO's S3 bucket, since the TLS certificate of images.cocodataset.org does not cover that name.
DEFAULT_BASE_URL = "https://s3.amazonaws.com/images.cocodataset.org"
ARCHIVE_BY_PART = {
    "annotations": "annotations/annotations_trainval2017.zip",
    "val": "zips/val2017.zip",
    "train": "zips/train2017.zip",
}
_MAX_ATTEMPTS = 5
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


def resume_download(url: str, path: Path) -> None:
    """Appends the missing bytes to `path`, or rewrites it if the server ignores range requests."""
    offset = path.stat().st_size if path.exists() else 0
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"})
    try:
        response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        if error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # the file is complete
            return
        raise
    mode = "ab" if response.status == http.HTTPStatus.PARTIAL_CONTENT else "wb"
    with response, path.open(mode) as file:
        shutil.copyfileobj(response, file, _CHUNK_BYTES)
        if response.length:
            raise ConnectionError(f"the connection closed with {response.length} bytes remaining")


def download_with_retries(url: str, path: Path, retry_delay_seconds: float) -> None:
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        print(f"Downloading {url}", flush=True)
        try:
            resume_download(url, path)
            return
        except (OSError, http.client.HTTPException) as error:
            if attempt == _MAX_ATTEMPTS:
                sys.exit(f"{url}: {error}. Run the command again to resume.")
            time.sleep(retry_delay_seconds)


def install_archive(url: str, directory: Path, retry_delay_seconds: float) -> None:
    """Downloads the ZIP file at `url` and extracts it to `directory`, unless an earlier invocation did."""
    archive_path = directory / url.rpartition("/")[2]
    marker_path = directory / f".{archive_path.stem}.done"
    if marker_path.exists():
        return
    download_with_retries(url, archive_path, retry_delay_seconds)
    try:
        with zipfile.ZipFile(archive_path) as archive:
            archive.extractall(directory)  # verifies the CRC of each file
    except zipfile.BadZipFile as error:
        archive_path.unlink()
        sys.exit(f"{archive_path}: corrupt ({error}), and was removed. Run the command again to download it.")
    marker_path.touch()
    archive_path.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the output directory")
    parser.add_argument("--parts", nargs="+", choices=ARCHIVE_BY_PART, default=list(ARCHIVE_BY_PART))
    parser.add_argument("--source", default=DEFAULT_BASE_URL, help="the base URL of a mirror with the same layout")
    parser.add_argument("--pause", type=float, default=5, help="the delay between attempts, in seconds")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        install_archive(f"{arguments.source}/{ARCHIVE_BY_PART[part]}", arguments.directory, arguments.pause)


if __name__ == "__main__":
    main()
