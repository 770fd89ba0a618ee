"""The host's work for a step with a device cache, on any machine: a stand-in for each graph returns at once.

RETINA_BENCHMARK_DATA names a dataset to use in place of the synthetic one.
"""

import os
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from retina.config import load_config
from retina.data.pipeline.device_loader import DeviceLoader
from retina.data.synthetic import write_shapes
from retina.runtime.cuda_graphs import GraphRunner
from retina.runtime.distributed import DistributedContext
from retina.training.initialization import build_data_pipeline, build_train_step, plan_run
from scripts.benchmarks.harness import print_row

_SETTINGS = ["train.batch_size=16", "augment.crop=512", "train.cuda_graph=true", "model.pretrained=false"]
_STEPS_PER_ROUND = 100


def benchmark_host_work(directory: Path, round_count: int) -> None:
    data_path = os.environ.get("RETINA_BENCHMARK_DATA") or write_shapes(directory, "host_work", 200, 0, (480, 640))
    device = torch.device("cpu")
    context = DistributedContext()
    plan = plan_run(load_config(None, [*_SETTINGS, f"data.train={data_path}"]), None, device, 1)
    pipeline = build_data_pipeline(plan, device)
    pipeline = replace(pipeline, device_loader=DeviceLoader(pipeline.dataset, device))
    train_step = build_train_step(plan, None, pipeline, device, context)
    train_step.accumulator.loss_names = ["loss"]
    outputs_by_runner = {train_step.accumulator.runner: torch.zeros(2), train_step.update_runner: torch.zeros(1)}
    images = torch.zeros(16, 1, 1, 3, dtype=torch.uint8)

    def skip_graph(runner: GraphRunner, *inputs: Tensor) -> Sequence[Tensor]:
        return [outputs_by_runner.get(runner, images)]

    step_batches = pipeline.load_steps(context, first_step=0, micro_batch_size=16, worker_count=0)
    step_seconds = []
    with mock.patch.object(GraphRunner, "__call__", skip_graph):
        for step in range(round_count * _STEPS_PER_ROUND):
            start_time = time.perf_counter()
            train_step(next(step_batches), step, 1.0)
            step_seconds.append(time.perf_counter() - start_time)
    title = "The host's work for a step of 16 crops, without uploads and launches"
    print_row(title, f"{1000 * statistics.median(step_seconds):.2f} ms")
