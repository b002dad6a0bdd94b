"""The signals that ask a command to stop."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Returns SIGINT, SIGTERM and SIGHUP. Under `nohup`, which ignores SIGHUP, that one is left out."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


def interrupt_on_stop_signals() -> None:
    """Makes every stop signal raise KeyboardInterrupt, as Ctrl-C does, so that unfinished files are removed."""
    for signal_number in stop_signals():
        signal.signal(signal_number, signal.default_int_handler)
