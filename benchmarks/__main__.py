import ctypes
import importlib
import pkgutil
import platform
import sys
from pathlib import Path

import typer

NAMES = [
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules([str(Path(__file__).parent)])
    if not module.name.startswith("_")
]

if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
    sys.exit(f"usage: python -m benchmarks NAME, where NAME is one of {', '.join(NAMES)}")
if platform.libc_ver()[0] == "glibc":
    # Keep freed memory. Baselines work on large tensors, and page faults would double their time.
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
typer.run(importlib.import_module(f"benchmarks.{sys.argv.pop(1).replace('-', '_')}").main)
