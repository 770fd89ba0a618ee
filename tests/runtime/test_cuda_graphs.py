from itertools import count

import torch

from retina.runtime.cuda_graphs import GraphRunner


def test_runner_replays_each_shape_and_applies_each_effect_once(graph_device):
    total = torch.zeros((), device=graph_device)
    runner = GraphRunner(lambda x: [x + total.add_(x.sum())], graph_device, "a sum", get_state=lambda: [total])
    outputs = [runner(torch.full((1 + value % 2,), float(value)))[0] for value in range(8)]
    assert [output[0].item() for output in outputs] == [0, 3, 6, 13, 18, 29, 36, 51]
    assert runner.replay_count == 4 and runner.failure is None


def test_runner_falls_back_once_when_a_scalar_changes(graph_device, capsys):
    factors = count(1)
    total = torch.zeros((), device=graph_device)
    runner = GraphRunner(lambda x: [total.add_(x * next(factors))], graph_device, "a sum", get_state=lambda: [total])
    for _ in range(4):
        runner(torch.tensor(1.0))
    assert total == 1 + 3 + 4 + 5  # the capture took the factor 2
    assert not runner.replay_count and capsys.readouterr().err.count("differs from eager mode") == 1


def test_runner_falls_back_once_when_the_capture_fails(graph_device, capsys):
    repairs = []
    runner = GraphRunner(lambda x: [x * x.item()], graph_device, "a square", on_failure=lambda: repairs.append(True))
    assert [runner(torch.tensor(float(value)))[0].item() for value in range(4)] == [0, 1, 4, 9]
    assert repairs == [True] and capsys.readouterr().err.count("a square failed") == 1

    next_runner = GraphRunner(lambda x: [x + 1], graph_device, "an increment")
    assert [next_runner(torch.tensor(value))[0].item() for value in range(3)] == [1, 2, 3]
    assert next_runner.replay_count == 1


def test_runner_postpones_verification_while_outputs_overflow(graph_device):
    runner = GraphRunner(lambda x: [x.exp()], graph_device, "an exponential")
    replay_counts = []
    for value in (0.0, 1000.0, 1.0, 2.0):
        runner(torch.tensor(value))
        replay_counts.append(runner.replay_count)
    assert replay_counts == [0, 0, 0, 1]
