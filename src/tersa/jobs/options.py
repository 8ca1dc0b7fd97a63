"""Checks of the options that several jobs take."""

from tersa.errors import TersaError

MAX_BATCH = 1024
MAX_THREADS = 1024


def check_batch_and_threads(batch: int | None, threads: int | None) -> None:
    for name, value, highest in ("batch", batch, MAX_BATCH), ("threads", threads, MAX_THREADS):
        if value is not None and not (isinstance(value, int) and 1 <= value <= highest):
            raise TersaError(f"{name} must be a whole number from 1 to {highest}, not {value}.")
