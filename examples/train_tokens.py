"""A small language model on token shards, mixed three to one from prose and code.

python examples/train_tokens.py s3://bucket/tokens

The first run makes the shards from text that comes with Python, and downloads GPT-2's tokenizer.
"""

import argparse
import hashlib
import inspect
import io
import statistics
from pydoc_data.topics import topics

import boto3
import numpy as np
import tokenizers
import torch

import shardscope

CONTEXT, WIDTH, BATCH = 32, 32, 8


def write_shards(url, tokenizer):
    texts = {"prose": "\n\n".join(topics.values()), "code": inspect.getsource(argparse)}
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    store = boto3.client("s3")
    for name, text in texts.items():
        tokens = np.array(tokenizer.encode(text).ids, dtype=np.uint16)
        for number, shard in enumerate(np.array_split(tokens, 4)):
            file = io.BytesIO()
            np.save(file, shard)
            store.put_object(
                Bucket=bucket, Key=f"{prefix}/{name}/{number}.npy".lstrip("/"), Body=file.getvalue()
            )


def widen(block):
    return block.astype(np.int64)


def mixed(url, tokenizer_hash):
    # With the hash, a checkpoint's loader state is refused for shards that another tokenizer made.
    options = {"shuffle": True, "transform": widen, "tokenizer_hash": tokenizer_hash}
    prose = shardscope.StreamingDataset(f"{url}/prose", sequence_length=CONTEXT + 1, **options)
    code = shardscope.StreamingDataset(f"{url}/code", sequence_length=CONTEXT + 1, **options)
    return shardscope.mix({prose: 3, code: 1})


class LanguageModel(torch.nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens = torch.nn.Embedding(vocabulary, WIDTH)
        self.positions = torch.nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.block = torch.nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, dropout=0.0, batch_first=True)
        self.head = torch.nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens):
        causal = torch.nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        return self.head(self.block(self.tokens(tokens) + self.positions, causal, is_causal=True))


def train(url, steps):
    tokenizer = tokenizers.Tokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer_hash = hashlib.sha256(tokenizer.to_str().encode()).hexdigest()
    try:
        dataset = mixed(url, tokenizer_hash)
    except shardscope.NotFoundError:
        write_shards(url, tokenizer)
        dataset = mixed(url, tokenizer_hash)
    loader = shardscope.DataLoader(dataset, batch_size=BATCH, num_workers=2)

    torch.manual_seed(0)
    model = LanguageModel(tokenizer.get_vocab_size())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    losses = []
    while len(losses) < steps:
        for blocks in loader:
            loss = torch.nn.functional.cross_entropy(
                model(blocks[:, :-1]).flatten(0, 1), blocks[:, 1:].flatten()
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            if len(losses) == steps:
                break
    print(f"Loss: {losses[0]:.2f} at first, {statistics.mean(losses[-5:]):.2f} at the end")
    print("Blocks read:", {name: shardscope.stats(dataset=name).samples for name in ("prose", "code")})
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="an s3:// prefix for the shards")
    parser.add_argument("--steps", type=int, default=100)
    train(**vars(parser.parse_args()))
