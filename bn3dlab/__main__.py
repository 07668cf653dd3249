"""Starts the command line."""

import os
import signal
import sys
import threading
import time


def _leave(*_: object) -> None:
    try:
        print("Interrupted.", file=sys.stderr, flush=True)
    finally:  # the same Ctrl-C may have ended the reader of a pipe
        os._exit(130)


def _leave_if_ctrl_c_goes_unheeded() -> None:
    """Python raises KeyboardInterrupt only once a kernel returns, and one with an endless loop never does."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)

    def watch() -> None:
        while os.read(signals, 1)[0] != signal.SIGINT:
            pass
        time.sleep(2)
        _leave()

    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    # An exception inside an import would come out as a traceback, or as another library's ImportError.
    usual = signal.signal(signal.SIGINT, _leave)
    from bn3dlab import cli

    signal.signal(signal.SIGINT, usual)
    if sys.argv[1:2] in (["check"], ["trace"]):  # they run an untried kernel in this process; `tune` has a worker
        _leave_if_ctrl_c_goes_unheeded()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a path need not be UTF-8
    cli.main(prog_name="bn3dlab")


if __name__ == "__main__":
    main()
