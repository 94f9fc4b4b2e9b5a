"""Runs the allsum command as a user does."""

import json
import os
import shlex
import subprocess
from html.parser import HTMLParser

from support.paths import build
from support.processes import PATIENCE

ALLSUM = build.program("allsum")
MARKUP = "<script>alert(1)<x y='\"&amp;"


def run(flags, *rest, status=0, **variables):
    command, env = [ALLSUM, *shlex.split(flags), *rest], os.environ | variables
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def plan(flags, *rest):
    return json.loads(run("plan --json " + flags, *rest).stdout)


def bench(flags, *rest, **variables):
    return json.loads(run("bench --json " + flags, *rest, **variables).stdout)


def refused(cause, flags, *rest, status=2, **variables):
    (line,) = run(flags, *rest, status=status, **variables).stderr.splitlines()
    assert cause in line


def saved(folder, content, name="input.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


class HtmlReport(HTMLParser):
    """Collects a report's text. Checks that it stands alone, and that every line stays within its chart."""

    def __init__(self, path, charts):
        super().__init__()
        self.text, self.charts = "", 0
        self.feed(path.read_text(encoding="utf-8"))
        assert self.charts == charts

    def handle_starttag(self, tag, attrs):
        assert tag not in ("script", "x") and not {"src", "href"} & dict(attrs).keys()
        self.charts += tag == "figure"
        for x, y in (point.split(",") for point in dict(attrs).get("points", "").split()):
            assert 0 <= float(x) <= 520 and 0 <= float(y) <= 310

    def handle_data(self, data):
        self.text += data
