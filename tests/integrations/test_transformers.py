"""transformers is imported within the tests, since that takes seconds in every process that collects them."""

import pytest
import torch

import shardscope
from tests.integrations.conftest import KEPT, filtered, on_ranks


def document(number):
    return {"input_ids": [number] * (2 + number % 4)}


def tiny_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, initializer_range=0.5, **sizes))


def test_a_packed_batch_gives_the_loss_of_its_documents_one_by_one(numbers):
    documents, model = filtered(numbers).map(document), tiny_model()
    rows = [torch.tensor([each["input_ids"]]) for each in documents]
    total = sum(model(row, labels=row).loss.item() * (row.numel() - 1) for row in rows)
    alone = pytest.approx(total / sum(row.numel() - 1 for row in rows), rel=1e-5)
    (batch,) = shardscope.DataLoader(documents.pack(16, split=False), batch_size=64)
    mask = batch.pop("segment_ids") > 0
    assert model(**batch, use_cache=False).loss.item() == alone
    assert model(**batch, use_cache=False, attention_mask=mask).loss.item() != alone


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_two_ranks_resume_exactly_and_evaluate_each_sample_once(numbers, tmp_path, kind):
    import tokenizers
    import transformers
    import trl

    from shardscope.pytorch.transformers import ShardscopeMixin

    base, config = (
        (trl.SFTTrainer, trl.SFTConfig)
        if kind == "SFTTrainer"
        else (transformers.Trainer, transformers.TrainingArguments)
    )
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"end": 0}, "end"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")

    class Noting(ShardscopeMixin, base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            assert "position_ids" in inputs and "attention_mask" not in inputs
            self.seen.append(inputs["input_ids"][inputs["labels"] >= 0].tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    def trained(checkpoint=None):
        packs = filtered(numbers).map(document).pack(8, split=False)
        args = config(
            tmp_path / "run",
            use_cpu=True,
            bf16=False,
            max_steps=8,
            save_steps=6,
            logging_steps=4,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=3,
        )
        trainer = Noting(tiny_model(), args=args, train_dataset=packs, processing_class=tokenizer)
        trainer.seen = []
        trainer.train(checkpoint)
        torch.distributed.barrier()
        return trainer

    def job():
        whole = trained()
        resumed = trained(str(tmp_path / "run" / "checkpoint-6"))
        assert resumed.seen == whole.seen[6:] and len(whole.seen) == 8
        torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict())
        assert whole.state.log_history[0]["shardscope/batches"] >= 4
        whole.seen = []
        assert whole.evaluate(whole.train_dataset)["eval_loss"] > 0
        return [token for batch in whole.seen for token in batch]

    evaluated = sorted(token for rank in on_ranks(2, job) for token in rank)
    assert evaluated == [token for number in KEPT for token in document(number)["input_ids"][1:]]
