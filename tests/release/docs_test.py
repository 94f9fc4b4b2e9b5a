"""The docs against the product: their links, variables, flags, programs and plans.

usage: docs_test.py BUILD
"""

import re
import shlex
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD, ROOT = Path(sys.argv[1]), Path(__file__).resolve().parents[2]
PAGES = {page: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def variables_read(*folders):
    files = [
        file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in (".cpp", ".py")
    ]
    return {name for file in files for name in re.findall(r'"(ALLSUM_[A-Z_]+)(?<!_INIT)"', file.read_text())}


def commands():
    """Our commands, from lines of shell blocks and from inline code, without what they go on to start."""
    for page, text in PAGES.items():
        joined = text.replace("\\\n", " ")
        for line in re.findall(
            r"(?:^|`|\$ )(allsum(?:-server| run| bench| plan| status) -[^`\n]*)", joined, re.M
        ):
            yield page.name, shlex.split(re.split(r" -- | --$| [|>&]", line)[0], comments=True)


class Docs(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def run_here(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=300, check=False
        )
        self.assertEqual(done.returncode, 0, f"{command}: {done.stderr}")
        return done.stdout

    def test_links_lead_somewhere(self):
        for page, text in PAGES.items():
            for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
                with self.subTest(page=page.name, link=f"{path}#{anchor}"):
                    target = (page.parent / path).resolve() if path else page
                    self.assertTrue(target.exists())
                    self.assertTrue(not anchor or anchor in anchors(PAGES[target]))

    def test_settings_lists_the_variables_that_are_read(self):
        listed = set(re.findall(r"`(ALLSUM_[A-Z_]+)", PAGES[ROOT / "docs" / "settings.md"]))
        self.assertEqual(listed, variables_read("client", "common", "server"))
        (known,) = re.findall(
            r"kKnown = {(.*?)}", (ROOT / "client/lib/runtime/unknown_variables.cpp").read_text(), re.S
        )
        self.assertEqual(listed, {f"ALLSUM_{name}" for name in re.findall(r"\w+", known)})

    def test_flags_exist(self):
        found = list(commands())
        self.assertGreater(len(found), 10)
        for page, words in found:
            name = words[:1] if words[0] == "allsum-server" else words[:2]
            known = re.findall(r"--?[\w-]+", self.run_here(BUILD / "bin" / name[0], *name[1:], "--help"))
            with self.subTest(page=page, command=words):
                self.assertEqual(
                    [word for word in words if re.match("--?[a-zA-Z]", word) and word not in known], []
                )

    def test_plans_run(self):
        plans = [words for _, words in commands() if words[1] == "plan" and "--workers" in words]
        self.assertTrue(plans)
        for words in plans:
            if not any(word.endswith((".json", ".csv")) for word in words):  # those are the reader's files
                self.run_here(BUILD / "bin" / "allsum", *words[1:])

    def test_the_programs_of_the_api_guide_print_their_sum(self):
        for language, compiler in [("c", ["cc", "-std=c99"]), ("cpp", ["c++", "-std=c++17"])]:
            (program,) = re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / "docs" / "api.md"], re.S)
            (source := self.folder / f"program.{language}").write_text(program)
            flags = [f"-I{ROOT}/client/include", f"-L{BUILD}/lib", f"-Wl,-rpath,{BUILD}/lib", "-lallsum"]
            self.run_here(*compiler, "-Wall", "-Werror", source, "-o", "program", *flags)
            printed = self.run_here(BUILD / "bin" / "allsum", "run", "-n", "4", "--", "./program")
            self.assertEqual(printed, "4 8 12\n" * 4)


if __name__ == "__main__":
    unittest.main(argv=sys.argv[:1])
