"""Fine-tunes a pretrained Hugging Face model to tell praise from complaint, with gradients summed by allsum.

    pip install transformers accelerate
    allsum run -- torchrun --nproc-per-node 2 client/examples/finetune.py

The reviews are made from templates, so that no data set is needed. Those that it is scored on use adjectives
that it was not trained on, which only a pretrained model can know.
"""

import argparse
import random
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    set_seed,
)

import allsum  # only for the counters

THINGS = ["film", "hotel", "meal", "book", "concert", "service", "phone", "trip"]
TEMPLATES = [
    "The {} was {}.",
    "I found the {} {}.",
    "Frankly, that {} is {}.",
    "All agreed: the {} seemed {}.",
]
TRAINING_WORDS = (
    ["bad", "awful", "boring", "poor", "horrible", "disappointing", "useless", "unpleasant"],
    ["good", "great", "lovely", "excellent", "enjoyable", "brilliant", "impressive", "pleasant"],
)
UNSEEN_WORDS = (
    ["terrible", "dreadful", "lousy", "miserable"],
    ["wonderful", "superb", "delightful", "fantastic"],
)


def make_reviews(tokenizer: Any, words: tuple[list[str], list[str]], count: int) -> list[dict[str, Any]]:
    choose = random.Random(0).choice
    return [
        {**tokenizer(choose(TEMPLATES).format(choose(THINGS), choose(words[label]))), "label": label}
        for label in [0, 1] * (count // 2)
    ]


def score(results: Any) -> dict[str, float]:
    return {"accuracy": float((results.predictions.argmax(-1) == results.label_ids).mean())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save", metavar="FOLDER", help="where to keep the result")
    arguments = parser.parse_args()

    # The only line that differs from a job on Gloo or NCCL. Trainer takes the group that it finds.
    dist.init_process_group("allsum")

    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, num_labels=2)
    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            use_cpu=not torch.cuda.is_available(),
            max_steps=arguments.steps,
            learning_rate=1e-4,
            # Not evaluate() before train(), after which Trainer leaves out DDP and each rank trains alone.
            eval_on_start=True,
            save_strategy="no",
            logging_steps=5,
            disable_tqdm=True,
            report_to="none",
        )
        trainer = Trainer(
            model,
            settings,
            train_dataset=make_reviews(tokenizer, TRAINING_WORDS, 1024),
            eval_dataset=make_reviews(tokenizer, UNSEEN_WORDS, 128),
            processing_class=tokenizer,
            compute_metrics=score,
        )
        trainer.train()
        before = trainer.state.log_history[0]["eval_accuracy"]
        after = trainer.evaluate()["eval_accuracy"]
        if arguments.save:
            trainer.save_model(arguments.save)

    if dist.get_rank() == 0:
        print(f"accuracy on unseen adjectives: {before:.0%} before, {after:.0%} after")
        print(allsum.counters())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
