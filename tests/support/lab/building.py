"""Lets a benchmark command set itself up."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]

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


def build(targets: Sequence[str], package_lists: Sequence[str] = ()) -> Path:
    """Builds the CMake targets and gives the folder of programs.

    `package_lists` names arrays of scripts/packages.sh that are needed besides the tests' own.
    """
    command = ["bash", "-c", _SCRIPT, "build", " ".join(package_lists), *targets]
    if subprocess.run(command, cwd=REPOSITORY, stdout=sys.stderr, check=False).returncode != 0:
        sys.exit(f"could not build {', '.join(targets)}")
    return REPOSITORY / "build" / "bin"
