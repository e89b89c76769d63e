"""A small language model from raw text, which the workers filter, tokenize and pack.

torchrun --standalone --nproc-per-node 2 examples/train_text.py s3://bucket/text text.pt

Kill it, and start it again on any number of ranks. The first run makes the shards from text that comes with
Python, and downloads GPT-2's tokenizer.
"""

import functools
from pydoc_data.topics import topics

import staged_job
import tokenizers
import torch

import shardscope

CONTEXT, WIDTH, BATCH = 32, 16, 2
END_OF_TEXT = 50_256


def write_shards(url, documents=2000):
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    with shardscope.ShardWriter(url, shard_samples=documents // 8) as writer:
        for paragraph in list(paragraphs)[:documents]:
            writer.write({"txt": " ".join(paragraph.split())})


@functools.cache
def tokenizer():
    return tokenizers.Tokenizer.from_pretrained("distilbert/distilgpt2")


def is_prose(sample):
    return len(sample["txt"].split()) >= 8 and sample["txt"].endswith(b".")


def tokenize(samples):
    return [each.ids for each in tokenizer().encode_batch([sample["txt"].decode() for sample in samples])]


def batches(url):
    documents = shardscope.StreamingDataset(url, shuffle=True)
    sequences = documents.filter(is_prose).map_batches(tokenize).pack(CONTEXT, eos=END_OF_TEXT)
    return shardscope.DataLoader(sequences, batch_size=BATCH, num_workers=1)


class LanguageModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        vocabulary = tokenizer().get_vocab_size()
        self.tokens = torch.nn.Embedding(vocabulary, WIDTH)
        self.positions = torch.nn.Embedding(CONTEXT, WIDTH)
        self.block = torch.nn.TransformerEncoderLayer(WIDTH, 1, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, vocabulary)

    def forward(self, batch):
        """The loss. A token attends only to earlier ones of its own document."""
        segments = batch["segment_ids"]
        later = torch.ones(CONTEXT, CONTEXT, dtype=torch.bool).triu(1)
        hidden = later | (segments[:, :, None] != segments[:, None, :])
        states = self.block(self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"]), hidden)
        logits, labels = self.head(states[:, :-1]).flatten(0, 1), batch["labels"][:, 1:].flatten()
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        return losses / (labels >= 0).sum().clamp(min=1)  # a last, short batch may have nothing to predict


if __name__ == "__main__":
    staged_job.main(__doc__, write_shards, batches, LanguageModel)
