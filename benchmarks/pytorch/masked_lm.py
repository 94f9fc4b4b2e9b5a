"""Fine-tunes a pretrained encoder to fill in masked words of Python's language reference.

The model is all-MiniLM-L6-v2, by the Sentence Transformers project (Apache 2.0), with a new output head that
is tied to its embedding. The text is the Python Software Foundation's, from the standard library.
"""

import hashlib
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import torch
import torch._dynamo  # loaded on first use otherwise, by every rank
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModel, AutoTokenizer

import allsum
from allsum.hooks import ErrorFeedback, error_feedback_hook

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROWS, ROW_TOKENS, MASKED_TOKENS = 4, 32, 5  # a rank's batch
LEARNING_RATE, WARM_UP_STEPS, EVALUATIONS = 2e-4, 20, 10
SHARED_RUN = 8  # a held-out row has no run of this many tokens that the training text has too


@dataclass
class Text:
    """Rows of tokens, each with the two that mark its ends."""

    training: Tensor
    held_out: Tensor
    mask_token: int


def read_text() -> Text:
    """Holds out every tenth paragraph. Code, tables and repeated paragraphs are left out."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    paragraphs = dict.fromkeys(
        " ".join(each.split()) for page in topics.values() for each in page.split("\n\n")
    )
    prose = [each for each in paragraphs if len(each) > 80 and _share_of_words(each) > 0.88]
    training: list[int] = []
    held_out: list[int] = []
    for index, tokens in enumerate(tokenizer(prose, add_special_tokens=False)["input_ids"]):
        (training if index % 10 else held_out).extend(tokens)

    def rows(tokens: list[int]) -> list[list[int]]:
        inner, first, last = ROW_TOKENS - 2, tokenizer.cls_token_id, tokenizer.sep_token_id
        return [[first, *tokens[at : at + inner], last] for at in range(0, len(tokens) - inner + 1, inner)]

    seen = _runs(training)
    unseen = [row for row in rows(held_out) if seen.isdisjoint(_runs(row))]
    return Text(torch.tensor(rows(training)), torch.tensor(unseen), tokenizer.mask_token_id)


def _share_of_words(text: str) -> float:
    return sum(character.isalpha() or character == " " for character in text) / len(text)


def _runs(tokens: list[int]) -> set[tuple[int, ...]]:
    return {tuple(tokens[at : at + SHARED_RUN]) for at in range(len(tokens) - SHARED_RUN + 1)}


def make_model(text: Text) -> Any:
    torch.manual_seed(0)
    encoder = AutoModel.from_pretrained(MODEL, add_pooling_layer=False)
    width = encoder.config.hidden_size
    head = nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, encoder.config.vocab_size)
    )
    head[-1].weight = encoder.get_input_embeddings().weight
    # The head starts with the words' frequencies, since learning those would be no test of the gradients.
    counts = text.training[:, 1:-1].flatten().bincount(minlength=encoder.config.vocab_size)
    head[-1].bias.data = (counts + 0.1).log()
    return _MaskedModel(encoder, head)


class _MaskedModel(nn.Module):  # type: ignore[misc]
    def __init__(self, encoder: Any, head: Any) -> None:
        super().__init__()
        self.encoder, self.head = encoder, head

    def forward(self, rows: Tensor, is_masked: Tensor, mask_token: int) -> Tensor:
        states = self.encoder(rows.masked_fill(is_masked, mask_token)).last_hidden_state
        return nn.functional.cross_entropy(self.head(states[is_masked]), rows[is_masked])


def _choose_masks(rows: int, generator: Any) -> Tensor:
    places = 1 + torch.rand(rows, ROW_TOKENS - 2, generator=generator).argsort()[:, :MASKED_TOKENS]
    return torch.zeros(rows, ROW_TOKENS, dtype=torch.bool).scatter_(1, places, True)


def _held_out_loss(model: Any, text: Text, rounds: int = 2) -> float:
    """The ranks share the work. Each row is masked `rounds` times, the same way in every evaluation."""
    rows = text.held_out.repeat(rounds, 1)
    masks = _choose_masks(len(rows), torch.Generator().manual_seed(0))
    own = slice(dist.get_rank(), None, dist.get_world_size())
    with torch.no_grad():
        total = model.eval()(rows[own], masks[own], text.mask_token) * len(rows[own])
    model.train()
    dist.all_reduce(total)
    return float(total) / len(rows)


@dataclass
class Run:
    losses: list[float]  # this rank's, at each step
    held_out: dict[int, float]  # by the number of steps taken
    bytes_sent: int  # while training, with those that were skipped as zeros
    weights_digest: str


def fine_tune(rank: int, model: Any, text: Text, steps: int, has_feedback: bool) -> Run:
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if has_feedback:
        ddp.register_comm_hook(ErrorFeedback(), error_feedback_hook)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / steps)
    )
    torch.manual_seed(rank)  # for dropout
    generator = torch.Generator().manual_seed(1000 + rank)
    losses, held_out, before = [], {0: _held_out_loss(model, text)}, _payload_bytes()
    for step in range(1, steps + 1):
        rows = text.training[torch.randint(len(text.training), (ROWS,), generator=generator)]
        optimizer.zero_grad()
        loss = ddp(rows, _choose_masks(ROWS, generator), text.mask_token)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step * EVALUATIONS % steps < EVALUATIONS:
            held_out[step] = _held_out_loss(model, text)
            if rank == 0:
                print(f"  step {step}: held-out loss {held_out[step]:.4f}", flush=True)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    return Run(losses, held_out, _payload_bytes() - before, hashlib.sha256(weights.numpy()).hexdigest())


def _payload_bytes() -> int:
    counters = allsum.counters()
    return counters.bytes_sent + counters.zero_bytes_skipped
