"""A study's training runs and their results, which are saved after each run so that the study can be resumed."""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypedDict

import retina
from retina.runtime.output_writer import OutputWriter, open_output_file
from retina.training.loss_buffer import DivergenceError

APCurve = list[tuple[float, float]]  # the minutes and the AP of each validation


class RunRecord(TypedDict):
    """The validation metrics of a run's best model. They are 0 or empty if the run diverged."""

    ap: float
    ap50: float
    curve: APCurve
    diverged: bool


class Records:
    """The results of one study on one dataset, by key. `open_records` creates it."""

    def __init__(self, writer: OutputWriter, file_name: str, results: dict[str, Any]) -> None:
        self.writer = writer
        self._file_name = file_name
        self._results = results

    def get_or_compute[Result](self, key: str, compute_result: Callable[[], Result]) -> Result:
        """Returns the saved result of `key`, or calls `compute_result` and saves its JSON-serializable value."""
        if key not in self._results:
            self._results[key] = compute_result()
            self.save()
        return self._results[key]

    def train_seeds(
        self, train_path: Path, val_path: Path, settings: Sequence[str], seed_count: int
    ) -> list[RunRecord]:
        """Returns a record for each seed, and trains only those that have none yet.

        Args:
            train_path: The training annotations. Only its name is part of the key.
            val_path: The validation annotations.
            settings: `KEY=VALUE` overrides.
            seed_count: The seeds are 0 to `seed_count - 1`.
        """
        runs = []
        for seed in range(seed_count):
            seeded_settings = [*settings, f"train.seed={seed}"]
            key = " ".join([train_path.name, *seeded_settings])
            runs.append(self.get_or_compute(key, partial(_record_run, train_path, val_path, seeded_settings)))
        return runs

    def save(self) -> None:
        self.writer.write_json(self._file_name, self._results)


@contextmanager
def open_records(path: Path, overwrite: bool, figure_names: Sequence[str] = ()) -> Iterator[Records]:
    """Locks a study's outputs, and loads its saved results.

    Args:
        path: The JSON file of the results.
        overwrite: Whether to discard the saved results, and to replace files that the study did not write.
        figure_names: The files next to `path` that the study writes through `Records.writer`.
    """
    with open_output_file(path, "study", overwrite=overwrite, sibling_names=figure_names) as writer:
        results = json.loads(path.read_bytes()) if path.exists() and not overwrite else {}
        records = Records(writer, path.name, results)
        records.save()  # the writer removes as stale any file that this invocation does not write
        yield records


def create_study_parser(description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with the options for `open_records`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("runs/studies"), help="the directory for results and plots")
    parser.add_argument("--overwrite", action="store_true", help="discard the saved results instead of resuming")
    return parser


def add_data_argument(parser: argparse.ArgumentParser) -> None:
    # The path is resolved because its last component names the results file.
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="a directory with train.json and val.json")


def format_variant_name(name: str, runs: Sequence[RunRecord]) -> str:
    """Appends the number of diverged runs, if any, since they lower the variant's mean AP."""
    diverged_count = sum(run["diverged"] for run in runs)
    return f"{name} ({diverged_count} diverged)" if diverged_count else name


def _record_run(train_path: Path, val_path: Path, settings: Sequence[str]) -> RunRecord:
    with tempfile.TemporaryDirectory() as output_directory:
        try:
            result = retina.train({"out": output_directory, "data": {"train": train_path, "val": val_path}}, *settings)
        except DivergenceError:  # any other error, such as an interrupt, is not a result
            return RunRecord(ap=0, ap50=0, curve=[], diverged=True)
    return RunRecord(
        ap=result.metrics["AP"],
        ap50=result.metrics["AP50"],
        curve=[(seconds / 60, ap) for seconds, ap in result.history],
        diverged=False,
    )
