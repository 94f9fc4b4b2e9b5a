"""Runs the allsum command as a user does."""

import json
import os
import shlex
import subprocess
import tempfile
import unittest
from html.parser import HTMLParser
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
PROGRAMS = Path(os.environ.get("TESTED_PROGRAMS", REPOSITORY / "build" / "bin"))
ALLSUM = PROGRAMS / "allsum"
MARKUP = "<script>alert(1)<x y='\"&amp;"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


class CommandTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def file(self, content, name="input.csv"):
        path = self.folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def attempt(self, flags, *rest):
        command = [ALLSUM, *shlex.split(flags), *rest]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    def output(self, flags, *rest):
        result = self.attempt(flags, *rest)
        self.assertEqual(result.returncode, 0, result.stderr)
        return result.stdout

    def plan(self, flags, *rest):
        return json.loads(self.output("plan --json " + flags, *rest))

    def bench(self, flags, *rest):
        return json.loads(self.output("bench --json " + flags, *rest))

    def refused(self, cause, flags, *rest, status=2):
        result = self.attempt(flags, *rest)
        self.assertEqual(result.returncode, status, result.stdout + result.stderr)
        self.assertIn(cause, result.stderr)
        self.assertEqual(result.stderr.count("\n"), 1, result.stderr)

    def near(self, found, expected, tolerance=1e-6):
        self.assertAlmostEqual(found, expected, delta=abs(expected) * tolerance)

    def page(self, path, charts):
        """Also checks that it stands alone, and that every line stays within its picture."""
        page = Page(path)
        self.assertEqual(len(page.all("figure")), charts)
        self.assertEqual(page.all("script") + page.all("x"), [])
        self.assertFalse([element for element in page.elements if {"src", "href"} & element[1].keys()])
        for line in page.all("polyline"):
            for x, y in (point.split(",") for point in line["points"].split()):
                self.assertTrue(0 <= float(x) <= 520 and 0 <= float(y) <= 310, line)
        return page
