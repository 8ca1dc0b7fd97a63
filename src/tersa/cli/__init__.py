"""The `tersa` command: arguments in, tables out."""

import errno
import os
import re
import signal
import sys
import warnings
from importlib.util import find_spec

from tersa.cli.commands import app
from tersa.errors import TersaError, first_line
from tersa.progress import printable, showing_progress
from tersa.resources import default_threads

QUIET_LIBRARIES = {"HF_HUB_VERBOSITY": "error", "TRANSFORMERS_VERBOSITY": "error"}
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
# As PyTorch on a GPU and on a CPU, ONNX Runtime, C++ and Python's threads each put it.
OUT_OF_MEMORY = "out of memory|can't allocate memory|Failed to allocate memory|bad_alloc|can't start new thread"


def main() -> None:
    """Runs a command, and turns a user's mistake into one message and the exit code 2."""
    for name, value in QUIET_LIBRARIES.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", str(default_threads()))  # NumPy would count the host's cores
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    warnings.filterwarnings("ignore", module="PIL")  # about size and odd tags; Tersa has its own messages
    warnings.filterwarnings("ignore", "Grad strides do not match")  # of 1×1 kernels, whose strides mean nothing
    # As an exception, a termination unwinds through the clean-up of a half-written folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    try:
        with showing_progress():
            app(prog_name="tersa")
    except TersaError as error:
        _fail(str(error))
    except ModuleNotFoundError as error:
        if find_spec("torch"):  # then this is no server
            raise
        _fail(f"This needs {error.name}, which a server lacks. Run Tersa's pip install again, without --no-deps.")
    except OSError as error:
        cure = " Make room where the output goes, and in TMPDIR." if error.errno in NO_ROOM else ""
        _fail(f"{error.filename or 'Input or output failed'}: {error.strerror or first_line(error)}.{cure}")
    except Exception as error:
        if not (isinstance(error, MemoryError) or re.search(OUT_OF_MEMORY, str(error))):
            raise
        _fail("Out of memory. Try a smaller --batch, or fewer tokens.")


def _fail(message: str) -> None:
    message = " ".join([message, *getattr(sys.exception(), "__notes__", [])])
    print(f"Error: {printable(message)}", file=sys.stderr)
    sys.exit(2)
