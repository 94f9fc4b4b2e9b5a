"""Removes each wait of liballsum-cuda in turn, and fails unless a test on the fake CUDA then fails.

usage: remove_waits.py run BUILD_DIR [WORDS]      WORDS narrows the waits by their comments
       remove_waits.py generate OUTPUT SOURCE...  used by the build

A wait is a line of client/cuda/ that ends in a `// wait:` comment. The build compiles a copy of the library
that skips the line which the variable REMOVED_WAIT names, and the tests load it in place of the real one.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "client" / "cuda"
MARK = "// wait: "
# A call of one of these is a wait, whether or not someone remembered the comment.
WAITING_CALL = re.compile(
    r"^\s+(if \(.*\) )?(wait_for|await)\(|cuStreamSynchronize\(|changed_\.wait\(|!has_finished\("
)


def generate(output: Path, sources: list[Path]) -> None:
    lines = ["#include <string_view>", 'static const std::string_view kRemoved = getenv("REMOVED_WAIT");']
    for source in sources:
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if MARK not in line and WAITING_CALL.search(line):
                sys.exit(f"{source}:{number}: a wait must be one line that ends in a `{MARK}` comment")
            switched = f'if (kRemoved != "{source.name}:{number}") {{ {line.split(MARK)[0]} }}'
            lines.append(switched if MARK in line else line)
    output.write_text("\n".join(["#include <cstdlib>", *lines, ""]))


def first_complaint(build: Path, wait: str, seconds_to_go_wrong: float = 0.1) -> str | None:
    """None if the tests pass."""
    env = {
        **os.environ,
        "LD_PRELOAD": str(build / "fake_cuda/lib/libcuda_waits.so"),
        "REMOVED_WAIT": wait,
        "SECONDS_TO_GO_WRONG": str(seconds_to_go_wrong),
    }
    command = [str(build / "bin/cuda_test"), "[waits]", "--abort"]
    result = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace", check=False)
    said = re.search(r".*(FAILED|fake CUDA:).*", result.stderr + result.stdout)
    return None if result.returncode == 0 else said[0] if said else f"status {result.returncode}"


def run(build: Path, words: str) -> None:
    waits = {
        f"{source.name}:{number}": line.split(MARK)[1]
        for source in sorted(SOURCES.glob("*.cpp"))
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if MARK in line and words in line
    }
    if not waits:
        sys.exit(f"no wait's comment has {words!r}")
    if complaint := first_complaint(build, "none"):
        sys.exit(f"The tests fail with nothing removed: {complaint}")
    missed = 0
    for wait, comment in waits.items():
        # A busy machine may not get as far as the fault in the usual time, so a miss is tried with more.
        complaint = first_complaint(build, wait) or first_complaint(build, wait, seconds_to_go_wrong=5)
        print(f"{wait}: without the wait {comment}\n    {complaint or 'NO TEST FAILED':.200}", flush=True)
        missed += complaint is None
    sys.exit(f"{missed} of {len(waits)} waits are not tested" if missed else 0)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["generate", output, *sources]:
            generate(Path(output), list(map(Path, sources)))
        case ["run", build, *words]:
            run(Path(build).resolve(), " ".join(words))
        case _:
            sys.exit(__doc__)
