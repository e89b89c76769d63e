import io

import numpy as np
import tokenizers

import shardscope
from tests.examples.conftest import example


def test_a_language_model_learns_from_two_sources_mixed_by_weight(minio):
    train_tokens, url = example("train_tokens"), f"s3://{minio.bucket}/tokens"
    losses = train_tokens.train(url, steps=15)
    assert losses[0] > 10 and max(losses[-3:]) < 8.5  # guessing among GPT-2's tokens gives 10.8

    def shard(source, number):
        stored = minio.client.get_object(Bucket=minio.bucket, Key=f"tokens/{source}/{number}.npy")
        return np.load(io.BytesIO(stored["Body"].read())).tolist()

    def blocks_of(source):
        shards = [shard(source, number) for number in range(4)]
        return {tuple(tokens[at : at + 33]) for tokens in shards for at in range(0, len(tokens), 33)}

    prose, code = blocks_of("prose"), blocks_of("code")
    read = [tuple(block.tolist()) for block in shardscope.DataLoader(train_tokens.mixed(url, "any"), None)]
    assert len(read) > 1000 and set(read) <= prose | code
    assert abs(sum(block in code for block in read) / len(read) - 0.25) < 0.01
    tokenizer = tokenizers.Tokenizer.from_pretrained("distilbert/distilgpt2")
    assert "Command-line parsing library" in tokenizer.decode(shard("code", 0))
