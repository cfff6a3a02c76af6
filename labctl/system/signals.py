"""Turns every request to stop into a KeyboardInterrupt, on which labctl stops its engine and keeps its results."""

import signal
import sys
import threading

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def handle_stop_signals() -> None:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup and background jobs ignore some on purpose.
            signal.signal(number, signal.default_int_handler)
    sys.unraisablehook = _repeat_lost_interrupt


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python discards an exception in a `__del__` method or a weakref callback, even a KeyboardInterrupt."""
    numbers = [number for number in _STOP_SIGNALS if signal.getsignal(number) is signal.default_int_handler]
    if unraisable.exc_type is KeyboardInterrupt and numbers:
        # After a delay, because it would be discarded inside this hook too.
        threading.Timer(0.05, signal.pthread_kill, (threading.main_thread().ident, numbers[0])).start()
    else:
        sys.__unraisablehook__(unraisable)
