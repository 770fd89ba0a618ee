import signal

import pytest

from retina.runtime.signals import handle_stop_signals


def test_only_a_second_sigint_forces_the_exit():
    requests = []
    previous_handler = signal.getsignal(signal.SIGTERM)
    with handle_stop_signals(lambda: requests.append(True)):
        for signal_number in (signal.SIGTERM, signal.SIGTERM, signal.SIGINT, signal.SIGTERM):
            signal.raise_signal(signal_number)
        assert len(requests) == 4
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGTERM) == previous_handler
