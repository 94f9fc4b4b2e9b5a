"""client/examples/elastic.py through a death, a join and a notice, against a replay in one process."""

import sys

from support.lab.elastic_replay import EXAMPLE, read_log, replay
from support.processes import finish, wait_until

DIES_WHILE_SENDING_ITS_STATE = f"""
import allsum, os, runpy
broadcast = allsum.Communicator.broadcast

def broadcast_and_die(comm, data, root):
    call = broadcast(comm, data, root=root, async_op=True)
    os.kill(os.getpid(), 9) if len(data) > 1 else call.wait()

allsum.Communicator.broadcast = broadcast_and_die
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""
DIES_BEFORE_SENDING_ITS_STATE = DIES_WHILE_SENDING_ITS_STATE.replace("len(data) > 1", "True")


def test_it_ends_with_the_weights_of_a_replay(processes):
    def start(arguments, **place):
        return processes.start([sys.executable, *arguments, "--steps", 10**9], {"ALLSUM_JOB": "e", **place})

    def wait_for(worker, holds):
        def shown():
            assert worker.running(), worker.err()
            return any(map(holds, read_log(worker.out())))

        wait_until("a step", shown)

    doomed = start(["-c", DIES_WHILE_SENDING_ITS_STATE], RANK="0", WORLD_SIZE="3")
    leaver, stayer = (start([EXAMPLE], RANK=rank, WORLD_SIZE="3") for rank in "12")
    joiner = start([EXAMPLE, "--join"])
    wait_for(joiner, lambda line: (line.rank, line.world_size) == (2, 3))
    assert doomed.wait() == -9
    leaver.popen.terminate()
    for worker in (stayer, joiner):
        wait_for(worker, lambda line: line.world_size == 2 and line.step % 50 == 0)
    for worker in (stayer, joiner):
        worker.popen.terminate()
    logs = [doomed.out(), *finish([leaver, stayer, joiner])]

    assert stayer.out().count("allsum: ") == 1, "only the death fails a call"
    lines = [line for log in logs for line in read_log(log)]
    compared = replay(lines)
    assert [line.weights for line, _ in compared] == [weights for _, weights in compared]
    assert len(compared) == len(lines)
    [(first, other_weights)] = replay([min(lines)._replace(world_size=2)])
    assert first.weights != other_weights, "the replay must depend on the ranks"
    assert compared[-1][0].loss < 0.8 * compared[0][0].loss


def test_a_joiner_does_not_start_afresh_when_the_model_is_lost(processes):
    place = {"ALLSUM_JOB": "lost", "RANK": "0", "WORLD_SIZE": "1"}
    doomed = processes.start([sys.executable, "-c", DIES_BEFORE_SENDING_ITS_STATE, "--steps", 10**9], place)
    joiner = processes.start([sys.executable, EXAMPLE, "--join"], {"ALLSUM_JOB": "lost"})
    assert (doomed.wait(), joiner.wait()) == (-9, 1)
    assert "every worker that had the model has gone" in joiner.err()
    assert not read_log(joiner.out())
