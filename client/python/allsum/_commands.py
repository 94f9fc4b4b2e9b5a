"""The commands that pip puts on the PATH. Each execs the native program of the same name."""

import os
import signal
import sys
from typing import NoReturn

from allsum._native import prefix


def _exec(name: str) -> NoReturn:
    program = prefix() / "bin" / name
    # Python ignores these, and the program and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execv(program, [name, *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"{name}: cannot run {program}: {error.strerror}; reinstall allsum")


def allsum() -> NoReturn:
    _exec("allsum")


def allsum_server() -> NoReturn:
    _exec("allsum-server")
