"""Input beyond a stated limit is refused without being loaded."""

import subprocess
import sys

import pytest

from tests.data.media.test_images import write_png_header
from tests.helpers import write_file

SCRIPT = """
import resource, sys
from retina import InputError
from retina.data.media.images import read_image
from retina.data.annotations.discovery import read_dataset
used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (200 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        (read_image if path.endswith(".png") else read_dataset)(path)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
def test_oversized_inputs_are_refused_under_memory_limit(tmp_path):
    aliases = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))
    entities = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
    files = [
        write_png_header(tmp_path / "huge.png", 100_000),
        write_file(tmp_path / "aliases.yaml", aliases),
        write_file(tmp_path / "deep.yaml", "a: " + "[" * 500_000),
        write_file(tmp_path / "deep.json", '{"info": ' + "[" * 10**7),
        write_file(
            tmp_path / "entities.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e9;</annotation>'
        ),
    ]
    for suffix in ("json", "xml", "csv", "yaml"):
        files.append(tmp_path / f"large.{suffix}")
        with files[-1].open("wb") as file:
            file.truncate(9 << 30)
    result = subprocess.run([sys.executable, "-c", SCRIPT, *files], capture_output=True, text=True)
    assert ["limit" in line for line in result.stdout.splitlines()] == [True] * len(files), result
