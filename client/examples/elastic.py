"""Trains a language model while its workers are pre-empted and added, with no checkpoint and no restart.

    export ALLSUM_SERVERS=r0,r1 ALLSUM_TOKEN_FILE=pool.token ALLSUM_JOB=demo
    RANK=0 WORLD_SIZE=3 allsum run -- python client/examples/elastic.py       # and ranks 1 and 2
    allsum run -- python client/examples/elastic.py --join                    # at any time

Kill any worker, or send it SIGTERM as a pre-emption notice. The model learns to predict the next byte of
Python's reference manual, which comes with Python.
"""

import argparse
import hashlib
import io
import signal
import sys
import threading
from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import allsum

CONTEXT = 16  # bytes that a prediction is made from
BATCH = 240  # of all ranks together, so that a change of ranks does not change what is learnt
NO_STATE = -1  # the step of a joiner until it has been given the model
HOST_SILENCE = 10  # seconds; a pre-empted host may just fall silent, and the default waits a minute for it


class Trainer:
    def __init__(self) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8)
        self.samples = text.unfold(0, CONTEXT + 1, 1)
        self.model = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, 256), nn.GELU(), nn.Linear(256, 256)
        )
        self.weights = list(self.model.parameters())
        self.optimizer = torch.optim.AdamW(self.weights, lr=2e-3)
        self.step = 0

    def gradient(self, rank: int, world_size: int) -> torch.Tensor:
        """Of this rank's share of the step's batch, with its share of the loss at the end."""
        chosen = torch.randint(len(self.samples), [BATCH], generator=torch.Generator().manual_seed(self.step))
        batch = self.samples[chosen[rank::world_size]].long()
        loss = nn.functional.cross_entropy(self.model(batch[:, :-1]), batch[:, -1], reduction="sum") / BATCH
        return torch.cat(
            [part.flatten() for part in (*torch.autograd.grad(loss, self.weights), loss.detach())]
        )

    def update(self, gradient: torch.Tensor) -> None:
        parts = gradient[:-1].split([weight.numel() for weight in self.weights])
        for weight, part in zip(self.weights, parts, strict=True):
            weight.grad = part.view_as(weight)
        self.optimizer.step()
        self.step += 1

    def save(self) -> bytearray:
        torch.save((self.model.state_dict(), self.optimizer.state_dict(), self.step), file := io.BytesIO())
        return bytearray(file.getvalue())

    def load(self, state: bytearray) -> None:
        model, optimizer, self.step = torch.load(io.BytesIO(state))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)

    def digest(self) -> str:
        return hashlib.sha256(nn.utils.parameters_to_vector(self.weights).detach().numpy()).hexdigest()[:16]


def share_state(comm: allsum.Communicator, trainer: Trainer) -> None:
    """Brings joiners up to date. If the sender is lost meanwhile, the next generation finds another."""
    steps = np.zeros(comm.world_size, np.int64)
    comm.all_gather(np.array([trainer.step], np.int64), out=steps)
    if steps.max() == NO_STATE:
        sys.exit("every worker that had the model has gone")
    if steps.min() == steps.max():
        return
    root = int(steps.argmax())
    state = trainer.save() if comm.rank == root else bytearray()
    size = np.array([len(state)], np.int64)
    comm.broadcast(size, root=root)
    state = state or bytearray(size[0])
    comm.broadcast(state, root=root)
    if trainer.step < steps[root]:
        trainer.load(state)


def train(comm: allsum.Communicator, trainer: Trainer, steps: int) -> None:
    notice = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: notice.set())
    has_changed, is_leaving = True, False
    while True:
        try:
            if has_changed:
                share_state(comm, trainer)
            gradient = trainer.gradient(comm.rank, comm.world_size)
            # If this returns on one survivor it does on all, so they all take the step or all repeat it.
            comm.all_reduce(gradient.numpy())
            trainer.update(gradient)
            if has_changed or trainer.step % 50 == 0 or trainer.step >= steps:
                place = f"generation {comm.change.generation}, rank {comm.rank} of {comm.world_size}"
                say(f"step {trainer.step}: {place}, loss {gradient[-1]:.3f}, weights {trainer.digest()}")
            if trainer.step >= steps:
                return
            if is_leaving:
                say(f"leaving after {trainer.step} of {steps} steps")
                return comm.leave()
            is_leaving = notice.is_set()  # one step later, so that a waiting joiner gets the model first
            has_changed = comm.regroup() is not None
        except allsum.PeerLost as error:
            say(str(error))
            comm.shrink()  # raises on a rank that the others have given up
            has_changed = True


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # in one write, since ranks may share their output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--join", action="store_true", help="join the running job that ALLSUM_JOB names")
    arguments = parser.parse_args()

    trainer = Trainer()  # first, or the job would wait for a joiner to make its model
    trainer.step = NO_STATE if arguments.join else 0
    say("waiting for the other workers")
    connect = allsum.Communicator.join if arguments.join else allsum.Communicator
    with connect(host_silence=HOST_SILENCE) as comm:
        train(comm, trainer, arguments.steps)


if __name__ == "__main__":
    main()
