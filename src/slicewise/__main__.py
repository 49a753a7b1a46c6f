"""The `slicewise` program, and `python -m slicewise`."""

import os
import signal


def main() -> None:
    if os.getpid() == 1:
        # Linux drops a signal that a container's first process has no handler for. A blocked one
        # waits, through the imports and an exec, for `processes.exit_on_signals`.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])
    from slicewise.cli import app

    app.main()


if __name__ == "__main__":
    main()
