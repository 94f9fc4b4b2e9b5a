"""Weakens the protocol in several ways, one at a time, and fails unless the simulator catches each.

usage: weaken.py BUILD_DIR [WORDS]      WORDS narrows the weakenings by their names
       weaken.py --check                only checks that every edit still applies

A weakening edits a copy of some source files. Its object is linked into the simulator ahead of the real ones.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RUNS = 4000

# Headers in flight have slots in the ring too. Without those, only what the ring retains is weakened.
OWN_SENT_HEADERS = ("call_queue_.replay_buffer().sent_header(task.header.chunk)", "*new ChunkHeader")

# By name: the files, and pairs of a text that is in them once and what takes its place.
WEAKENINGS = {
    "a replay buffer one slot short": (
        "client/lib/core/call_queue.cpp client/lib/core/lane.cpp",
        OWN_SENT_HEADERS,
        ("prepare_replay(held, path.window)", "prepare_replay(held, std::max<size_t>(1, path.window - 1))"),
    ),
    "part of a sum reaches the user's buffer": (
        "client/lib/core/lane.cpp",
        (
            "  reader_.give_back();",
            """  if (answered_ < sent_ && reader_.holds_part_of_a_frame()) {
                   const ChunkTask& task = tasks_[answered_];
                   const auto held = reader_.room().data() - reader_.payload();
                   const bool is_plain = task.header.call.format().is_exact() &&
                                         reader_.header().blocks == blocks_of(task.header).all();
                   if (held > 0 && is_plain && task.output) std::copy_n(reader_.payload(), held, task.output);
                 }
                 reader_.give_back();""",
        ),
    ),
    "a sum is sent again as an input": (
        "client/lib/core/lane.cpp",
        (
            "kept.keep_packed(answer,",
            "ChunkHeader sum = answer; sum.form = Form::kInput; kept.keep_packed(sum,",
        ),
    ),
    "a rounded sum is taken from the user's buffer again": (
        "client/lib/core/call_queue.cpp",
        ("is_lossless = call.format().is_exact()", "is_lossless = true"),
    ),
    "the user's buffer serves for one chunk too many": (
        "client/lib/core/call_queue.cpp",
        ("chunk + slots_.size() < posted.end_chunk", "chunk + slots_.size() <= posted.end_chunk"),
    ),
    "a borrowed chunk is not copied for a replay": (
        "client/lib/core/replay_buffer.cpp",
        ("if (slot.borrowed != nullptr) keep(slot.header, slot.borrowed, slot.count);", ""),
    ),
    "a rank deals past the lead": (
        "client/lib/core/dealer.cpp",
        ("chunk < first_unanswered + plan_.lead", "chunk < first_unanswered + window_"),
    ),
    "a plan holds one chunk too soon": (
        "client/lib/core/dealer.cpp",
        ("next_ = {chunk + plan_.lead,", "next_ = {chunk + std::max(1U, plan_.lead - 1),"),
    ),
    "a call that has begun is cut anew": (
        "client/lib/core/call_queue.cpp",
        ("progress.calls_begun = calls_begun_;", "progress.calls_begun = finished_calls_;"),
    ),
    "a rank resumes before its lanes have drained": (
        "client/lib/core/lane.cpp",
        ("if (answered_ < prepared_) set_draining(true);", ""),
    ),
    "a reducer sums what was sent before a fence": (
        "server/core/lane.cpp",
        ("(state.epoch == epoch_ && !faulted_)", "!faulted_"),
    ),
    "a reducer that is out is not dialled": (
        "client/lib/core/membership.cpp",
        ("connections_.dial_if_due(", "if (!started_ || uses(reducer)) connections_.dial_if_due("),
    ),
    "lanes outlast a compaction of the view": (
        "client/lib/core/membership.cpp server/core/job.cpp",
        ("!view_.keeps_lanes_of(before, peer.id)", "view_.entry(peer.id) != before.entry(peer.id)"),
        ("!view.keeps_lanes_of(view_, self_)", "view.entry(self_) != view_.entry(self_)"),
    ),
    "a reducer is used at two addresses": (
        "client/lib/core/pool_directory.cpp",
        ("other && *other != reducer", "false"),
    ),
    "an own reducer that never had all ranks is believed": (
        "client/lib/core/membership.cpp",
        ("peer.is_own() && !peer.has_had_all_ranks", "false"),
    ),
    "a host that is cut off believes its own reducer": (
        "client/lib/core/diagnosis.cpp",
        ("list != &Report::closed && is_cut_off()", "false"),
    ),
    "a closing rank does not wait for the others": (
        "client/lib/core/failure_detector.cpp",
        ("return min_first_missing_ >= first_missing ||", "return true ||"),
    ),
    "a rank says that it is done before it holds the sums": (
        "client/lib/core/membership.cpp",
        (
            ".first_missing = progress.first_missing,",
            ".first_missing = std::max(progress.first_missing, progress.next_to_send),",
        ),
    ),
    "a reducer drops its sums when one rank leaves": (
        "server/core/lane.cpp",
        (
            "  --listeners_;",
            "  --listeners_; for (size_t each = 0; each < ranks_.size(); ++each) drop(each);",
        ),
    ),
    "a chunk's payload is not checked": (
        "proto/chunk_reader.cpp",
        ("state_ = is_intact ?", "state_ = true ?"),
    ),
    "a stopped rank's host is not asked": (
        "server/core/job.cpp",
        ("if (member.peer->host_answers()) member.host_heard = now;", ""),
    ),
    "a silent reducer's connection is closed": (
        "client/lib/core/pool_connections.cpp",
        ("peer.is_up() && disposal == Disposal::kPark", "false"),
    ),
    "survivors fail their calls without settling": (
        "server/core/job.cpp",
        ("view_.departed.empty() ? 0 : cut,", "view_.departed.empty() ? 0 : std::min(cut, first_chunk),"),
    ),
    "survivors wait for a part that none of them holds": (
        "client/lib/core/call_queue.cpp",
        ("if (departed.empty() || carries_markers_) return bound;", "return bound;"),
    ),
    "a survivor takes its own last call for that of all": (
        "client/lib/core/regrouping.cpp",
        ("ballots[member].finished_calls", "ballot_.finished_calls"),
    ),
    "half of a job may go on, whichever half": (
        "proto/view.cpp",
        (" && here.front() == voters.front()", ""),
    ),
    "a silent rank is taken to have ended": (
        "client/lib/core/failure_detector.cpp",
        ("Verdict{*loss, loss->ranks}", "Verdict{*loss, loss->ranks, loss->ranks}"),
    ),
    "a rank that goes on elsewhere is taken to have ended": (
        "client/lib/core/membership_leaving.cpp",
        ("roster_.goes_on(), view_.departed}", "false, view_.departed}"),
    ),
    "a member moves whatever the others vote": (
        "client/lib/core/regrouping.cpp",
        ("if (all_members(&Ballot::has_started))", "if (holds_next_)"),
    ),
    "a joiner counts before every member has moved": (
        "client/lib/core/regrouping.cpp",
        ("return (*ballots)[member].is_cast;", "return true;"),
    ),
    "an earlier view's fence is taken for this one's": (
        "client/lib/core/lane.cpp",
        (" && frame.chunk == epoch_", ""),
    ),
}


def weakened(files: str, *edits: tuple[str, str]) -> str:
    text = "".join((ROOT / file).read_text() for file in files.split())
    for old, new in edits:
        if text.count(old) != 1:
            sys.exit(f"{old!r} is in {files} {text.count(old)} times; bring {Path(__file__).name} up to date")
        text = text.replace(old, new)
    return text


def build_simulator(build: Path, folder: Path, file: str, text: str) -> Path:
    commands = subprocess.check_output(
        ["ninja", "-C", build, "-t", "commands", "simulator"], text=True
    ).splitlines()
    compiler = next(words for words in map(shlex.split, commands) if words[-1] == str(ROOT / file))
    linker = shlex.split(commands[-1].split("&&")[1])
    source, weak, program = folder / "weak.cpp", folder / "weak.o", folder / "simulator"
    source.write_text(text)
    # The build's own flags are kept, since its precompiled header is valid only with them.
    subprocess.run(
        [*compiler[: compiler.index("-MD")], "-w", "-c", source, "-o", weak], cwd=build, check=True
    )
    linker[linker.index("-o") + 1] = str(program)
    subprocess.run([linker[0], weak, *linker[1:]], cwd=build, check=True)
    return program


def first_failure(simulator: Path) -> str | None:
    return first_failure_in(simulator, "runs", str(RUNS)) or first_failure_in(simulator, "deaths")


def first_failure_in(simulator: Path, *arguments: str) -> str | None:
    command = ["timeout", "600", str(simulator), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        failure = next((line[7:].strip() for line in run.stdout or () if line.startswith("FAILED ")), None)
        if failure:
            run.terminate()
        elif run.wait() == 124:
            sys.exit(f"{simulator} did not finish")
    return failure


def main() -> int:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    build, words = Path(sys.argv[1]).resolve(), "".join(sys.argv[2:])
    chosen = {name: (how[0].split()[0], weakened(*how)) for name, how in WEAKENINGS.items() if words in name}
    if not chosen:
        sys.exit(f"no weakening's name has {words!r}")
    if sys.argv[1] == "--check":
        return 0
    subprocess.run(["ninja", "--quiet", "-C", build, "simulator"], check=True)
    if failure := first_failure(build / "bin" / "simulator"):
        sys.exit(f"The simulator fails with nothing weakened: {failure}")

    caught = 0
    for name, (file, text) in chosen.items():
        with tempfile.TemporaryDirectory() as folder:
            failure = first_failure(build_simulator(build, Path(folder), file, text))
        print(f"{name}\n    {failure[:200] if failure else 'NOT CAUGHT'}", flush=True)
        caught += failure is not None
    print(f"{caught} of {len(chosen)} caught")
    return 0 if caught == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
