"""The docs against the product: their links, flags, programs and plans."""

import re
import shlex

import pytest

from support.paths import REPOSITORY, build

ALLSUM = build.program("allsum")
PAGES = {page: page.read_text() for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}


def anchors(text):
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def commands():
    """Our commands, from lines of shell blocks and from inline code, without what they go on to start."""
    for page, text in PAGES.items():
        joined = text.replace("\\\n", " ")
        for line in re.findall(
            r"(?:^|`|\$ )(allsum(?:-server| run| bench| plan| status) -[^`\n]*)", joined, re.M
        ):
            yield page.name, shlex.split(re.split(r" -- | --$| [|>&]", line)[0], comments=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(PAGES[target]), f"{path}#{anchor}"


def test_flags_exist(processes):
    found = list(commands())
    assert len(found) > 10
    for page, words in found:
        name = words[:1] if words[0] == "allsum-server" else words[:2]
        known = re.findall(r"--?[\w-]+", processes.run([build.program(name[0]), *name[1:], "--help"]).out())
        assert not [word for word in words if re.match("--?[a-zA-Z]", word) and word not in known], page


def test_plans_run(processes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plans = [words for _, words in commands() if words[1] == "plan" and "--workers" in words]
    assert plans
    for words in plans:
        if not any(word.endswith((".json", ".csv")) for word in words):  # those are the reader's files
            processes.run([ALLSUM, *words[1:]])


@pytest.mark.parametrize(("language", "compiler"), [("c", "cc -std=c99"), ("cpp", "c++ -std=c++17")])
def test_the_programs_of_the_api_guide_print_their_sum(processes, tmp_path, language, compiler):
    (text,) = re.findall(rf"```{language}\n(.*?)```", PAGES[REPOSITORY / "docs" / "api.md"], re.S)
    source, program, lib = tmp_path / f"program.{language}", tmp_path / "program", build.folder / "lib"
    source.write_text(text)
    flags = [f"-I{REPOSITORY}/client/include", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lallsum"]
    processes.run([*compiler.split(), "-Wall", "-Werror", source, "-o", program, *flags])
    assert processes.run([ALLSUM, "run", "-n", 4, "--", program]).out() == "4 8 12\n" * 4
