import inspect
import pkgutil

import pytest

from scripts.benchmark import PARTS


@pytest.mark.parametrize("part", PARTS.values(), ids=PARTS)
def test_part_names_existing_function(part):
    function = pkgutil.resolve_name(f"scripts.benchmarks.{part.function_name}")
    assert ("device" in inspect.signature(function).parameters) == part.uses_gpu
