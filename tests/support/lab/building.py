"""What the benchmark commands share: their common flags, their build, and how they end."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from support.lab.cluster import why_no_lab
from support.paths import REPOSITORY, build
from support.processes import SKIPPED, HarnessError

_SCRIPT = """
set -euo pipefail
source scripts/packages.sh
packages=("${build_packages[@]}" "${test_packages[@]}")
for list in $1; do
  elements="$list[@]"
  packages+=("${!elements}")
done
install_packages "${packages[@]}"
cmake -S . -B build -G Ninja -DBUILD_TESTING=ON >/dev/null
cmake --build build --parallel "$(nproc)" --target "${@:2}"
"""


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--build", type=Path, metavar="DIR", help="use this finished build; install and build nothing")
    add("--programs", type=Path, metavar="FOLDER", help="the same, given the build's bin folder")
    return parser


def at_least(least: int) -> Callable[[str], int]:
    """A type for argparse."""

    def whole_number(text: str) -> int:
        if not text.isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} on")
        return int(text)

    return whole_number


def prepare(
    options: argparse.Namespace, targets: Sequence[str], package_lists: Sequence[str] = (), lab: bool = True
) -> None:
    """Builds the CMake targets, unless the options name a build. Exits with SKIPPED if a lab cannot run.

    `package_lists` names arrays of scripts/packages.sh that are needed besides the tests' own.
    """
    if lab and (reason := why_no_lab()):
        print(f"skipped: {reason}", file=sys.stderr)
        sys.exit(SKIPPED)
    if options.build or options.programs:
        build.folder = options.build.resolve() if options.build else options.programs.resolve().parent
        return
    command = ["bash", "-c", _SCRIPT, "build", " ".join(package_lists), *targets]
    if subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"could not build {', '.join(targets)}")


def run_main(main: Callable[[], int | None]) -> NoReturn:
    try:
        sys.exit(main())
    except HarnessError as error:
        sys.exit(f"FAILED: {error}")
