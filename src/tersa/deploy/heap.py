"""Hands freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps what each discarded model freed, which adds up to a gigabyte over a search."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
