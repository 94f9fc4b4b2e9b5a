"""Lightning, accelerate, Hugging Face Trainer and DeepSpeed end with Gloo's weights, or one process's."""

import os
import runpy
import sys
from pathlib import Path

import deepspeed
import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from ranks import run, same_as_gloo
from reference import MLP_BYTES, fit, loss_of, mlp, values, weights_of
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer, Trainer, TrainingArguments

import allsum
from support.forked import fork_ranks
from support.processes import reserve_port


@pytest.fixture(autouse=True)
def as_under_torchrun(monkeypatch):
    launcher = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
    for name, value in {**launcher, "TORCHELASTIC_RUN_ID": "none"}.items():
        monkeypatch.setenv(name, value)


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def training_step(self, batch):
        loss = self.layers(batch).square().mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def test_lightning(tmp_path):
    def train(_):
        # Lightning makes the group itself, from the backend's name.
        backend = torch.distributed.get_backend()
        port = [reserve_port()]
        torch.distributed.broadcast_object_list(port)
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        os.environ["MASTER_PORT"] = str(port[0])
        model = Regression()
        trainer = lightning.Trainer(
            strategy=DDPStrategy(process_group_backend=backend),
            accelerator="cpu",
            devices=2,
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
            default_root_dir=tmp_path / backend,
        )
        trainer.fit(model, torch.utils.data.DataLoader(values(0, (48, 32)), batch_size=8))
        return weights_of(model), trainer.callback_metrics["loss"]

    assert same_as_gloo(train).reducers["all_reduce"].bytes >= 3 * MLP_BYTES


def test_accelerate():
    def train(rank):
        accelerator = Accelerator(cpu=True)  # it keeps the group that it finds
        model = mlp(seed=rank)
        model, optimizer = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        )
        for step in range(3):
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, rank, step))
            optimizer.step()
        assert accelerator.gather(torch.tensor([rank])).tolist() == [0, 1]
        return weights_of(model), allsum.counters()

    [expected] = fork_ranks(lambda _: fit(mlp(), 0, 1), 1)
    for weights, counters in run(train, 2):
        torch.testing.assert_close(weights, expected)
        assert counters.reducers["all_reduce"].bytes >= 3 * MLP_BYTES and not counters.fallback


def tiny_bert():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(BertConfig(vocab_size=100, **shape))


def test_hugging_face_trainer(tmp_path):
    def train(_):
        model = tiny_bert()
        data = [{"input_ids": torch.randint(100, (12,)), "label": index % 2} for index in range(48)]
        settings = TrainingArguments(tmp_path, use_cpu=True, max_steps=3, report_to="none", disable_tqdm=True)
        trainer = Trainer(model, settings, train_dataset=data, eval_dataset=data)
        trainer.train()
        return weights_of(model), trainer.evaluate()["eval_loss"]

    assert same_as_gloo(train).reducers["all_reduce"].bytes >= 3 * 4 * 29_000


def test_the_example_sums_its_gradients_on_the_reducers(tmp_path):
    example, port = Path(__file__).parents[2] / "client/examples/finetune.py", reserve_port()

    def save_model(_):
        tiny_bert().save_pretrained(tmp_path)
        BertTokenizer().save_pretrained(tmp_path)

    def launch(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT=str(port))
        sys.argv = [str(example), "--model", str(tmp_path), "--steps", "3"]
        runpy.run_path(str(example), run_name="__main__")
        return allsum.counters()

    fork_ranks(save_model, 1)  # this process must start no threads, since it forks
    assert fork_ranks(launch, 2)[0].reducers["all_reduce"].bytes >= 3 * 4 * 29_000


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_deepspeed(stage, monkeypatch):
    # It would compile, for minutes, an all-reduce that only its inference uses.
    monkeypatch.setattr(sys.modules["deepspeed.comm.torch"], "build_shm_op", lambda: None)

    def train(rank):
        model = mlp()
        zero = {"stage": stage, "reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000}
        config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": zero}
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(3):
            engine.backward(loss_of(engine, rank, step))
            engine.step()
        with deepspeed.zero.GatheredParameters(model.parameters()):
            return weights_of(model)

    assert same_as_gloo(train).bytes_sent >= 3 * MLP_BYTES
