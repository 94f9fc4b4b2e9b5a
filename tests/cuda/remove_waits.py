"""Removes each wait of liballsum-cuda in turn, and fails unless a test on the fake CUDA then fails.

usage: remove_waits.py BUILD_DIR [WORDS]      WORDS narrows the waits by their comments

A wait is a line of client/cuda/ that ends in a `// wait:` comment. Copies of the files skip the line that
the variable REMOVED_WAIT names. They are linked with the build's other objects into a library that the tests
load in place of the real one.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "client" / "cuda"
MARK = "// wait: "
# A call of one of these is a wait, whether or not someone remembered the comment.
WAITING_CALL = re.compile(
    r"^\s+(if \(.*\) )?(wait_for|wait_until_done)\(|cuStreamSynchronize\(|changed_\.wait\(|!has_finished\("
)
TESTS = "[waits]"
PREAMBLE = """#include <cstdlib>
#include <string_view>
static const std::string_view kRemovedWait = std::getenv("REMOVED_WAIT");
"""


def tests_fail(build: Path, library: Path, wait: str) -> str | None:
    """The first line of the complaint, or None if the tests pass."""
    result = subprocess.run(
        [build / "bin" / "cuda_test", TESTS, "--abort"],
        env={**os.environ, "LD_PRELOAD": str(library), "REMOVED_WAIT": wait},
        capture_output=True,
        text=True,
        errors="replace",
        timeout=600,
        check=False,
    )
    if result.returncode == 0:
        return None
    said = [line for line in result.stderr.splitlines() if line.startswith(("FAILED", "fake CUDA"))]
    said += [line.strip() for line in result.stdout.splitlines() if "FAILED" in line]
    return said[0] if said else f"the tests ended with status {result.returncode}"


def with_switches(source: Path) -> str:
    lines = source.read_text().splitlines()
    for index, line in enumerate(lines):
        if MARK in line:
            lines[index] = f'if (kRemovedWait != "{source.name}:{index + 1}") {{ {line.split(MARK)[0]} }}'
    return "\n".join(lines) + "\n"


def build_library(build: Path, folder: Path, sources: set[Path]) -> Path:
    inputs = (build / "fake_cuda" / "link-inputs").read_text().split(";")
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): shlex.split(entry["command"]) for entry in entries}
    command = commands[SOURCES / "pipeline.cpp"]
    copy, library = folder / "switched.cpp", folder / "liballsum-cuda.so"
    copy.write_text(PREAMBLE + "".join(map(with_switches, sorted(sources))))
    replaced = {f"{source.name}.o" for source in sources}
    others = [name for name in inputs if Path(name).name not in replaced]
    link = ["-shared", "-o", library, "-ldl", "-lrt", f"-Wl,--no-undefined,-rpath,{Path(inputs[-1]).parent}"]
    subprocess.run([*command[: command.index("-o")], "-O0", "-w", copy, *others, *link], check=True)
    return library


def main() -> int:
    build, words = Path(sys.argv[1]).resolve(), "".join(sys.argv[2:])
    waits, sources, problems = {}, set(), 0
    for source in sorted(SOURCES.glob("*.cpp")):
        for number, line in enumerate(source.read_text().splitlines(), 1):
            if MARK in line and words in line:
                waits[f"{source.name}:{number}"] = line.split(MARK)[1]
                sources.add(source)
            elif MARK not in line and WAITING_CALL.search(line):
                print(f"{source.name}:{number}: this wait has no `{MARK}` comment")
                problems += 1
    if not waits:
        sys.exit(f"no wait's comment has {words!r}")

    with tempfile.TemporaryDirectory() as folder:
        library = build_library(build, Path(folder), sources)
        if complaint := tests_fail(build, library, "none"):
            print(f"The tests fail with nothing removed: {complaint}")
            return 1
        for wait, comment in waits.items():
            complaint = tests_fail(build, library, wait)
            print(f"{wait}: without the wait {comment}")
            print(f"    {complaint[:200] if complaint else 'NO TEST FAILED'}", flush=True)
            problems += complaint is None
    print(f"{len(waits)} waits, {problems} problems")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
