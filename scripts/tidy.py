"""Runs clang-tidy on those of the given files that the build compiles, skipping any that has passed as it is.

usage: tidy.py BUILD_DIR FILE...
"""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "allsum" / "tidy-passed"
TIDY = ["clang-tidy-19", "--quiet", "--extra-arg=-Wno-unknown-warning-option", "--extra-arg=-Wno-error"]
# The analyzer's default depth would take most of CI's time.
TIDY += [f"--extra-arg={word}" for word in ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=10000")]
# So would the standard library's unused templates. A template is checked in the files that use it.
TIDY += ["--extra-arg=-fdelayed-template-parsing", "--extra-arg=-Wno-delayed-template-parsing-in-cxx20"]


def fingerprint(entry: dict[str, str]) -> str:
    """Covers the file, all that it includes, its comments (for NOLINT) and the checks that apply to it."""
    command = shlex.split(entry["command"])
    output = command.index("-o")
    del command[output : output + 2]
    source = subprocess.check_output([*command, "-E", "-P", "-C", "-dD"], cwd=entry["directory"])
    checks = subprocess.check_output([TIDY[0], "--dump-config", entry["file"], "--"])
    return hashlib.sha256(source.replace(bytes(ROOT), b"") + checks).hexdigest()


def passes(build: Path, entry: dict[str, str]) -> bool:
    record = PASSED / fingerprint(entry)
    if record.exists():
        return True
    result = subprocess.run(
        [*TIDY, "-p", str(build), entry["file"]], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        print(result.stdout or result.stderr, flush=True)
        return False
    record.touch()
    return True


def main() -> int:
    build = Path(sys.argv[1])
    wanted = {Path(name).resolve() for name in sys.argv[2:]}
    entries = json.loads((build / "compile_commands.json").read_text())
    chosen = {entry["file"]: entry for entry in entries if Path(entry["file"]).resolve() in wanted}
    PASSED.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(pool.map(lambda entry: passes(build, entry), chosen.values())).count(False)
    print(f"clang-tidy: {len(chosen)} files, {failures} with findings")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
