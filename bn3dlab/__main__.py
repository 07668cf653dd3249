"""Starts the command line."""

import atexit
import gc
import os
import signal
import sys

_WORKER_IMPORTS = {  # by command
    "check": "bn3dlab.checks.one_case",
    "export": "bn3dlab.checks.one_case",
    "trace": "bn3dlab.bottleneck.tracer",
}


def _leave(*_: object) -> None:
    try:
        print("Interrupted.", file=sys.stderr, flush=True)
    finally:  # the same Ctrl-C may have ended the reader of a pipe
        os._exit(130)


def main() -> None:
    # An exception inside an import would come out as a traceback, or as another library's ImportError.
    usual = signal.signal(signal.SIGINT, _leave)
    from bn3dlab.worker import idle, process

    gc.set_threshold(process.GC_THRESHOLD)
    atexit.register(gc.freeze)  # the last collections would take a tenth of a short sweep
    if sys.argv[2:] and sys.argv[1] in _WORKER_IMPORTS:
        idle.start_ahead(_WORKER_IMPORTS[sys.argv[1]])
    from bn3dlab import cli

    signal.signal(signal.SIGINT, usual)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # a path need not be UTF-8
    cli.main(prog_name="bn3dlab")


if __name__ == "__main__":
    main()
