"""The `orchestrate` command, also as `python -m orchestrator`: what must precede its imports."""

import gc
import os

from workers.system.environment import ONE_BLAS_THREAD


def main() -> None:
    os.environ.update(ONE_BLAS_THREAD)  # Or a thread on each core spins while the workers start.
    gc.set_threshold(50_000)  # With Python's 700, collections take a tenth of a short command.
    from orchestrator import cli

    try:
        cli.main()
    finally:
        gc.freeze()  # Spares the collection at the interpreter's exit.


if __name__ == "__main__":
    main()
