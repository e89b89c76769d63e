"""A video classifier on clips, of which `flat_map` cuts as many as each video holds.

python examples/train_video.py s3://bucket/videos

The videos are made up, so that nothing is downloaded: stripes that move left or right.
"""

import argparse
import io

import av
import numpy as np
import torch

import shardscope

FRAMES, FPS, SIZE = 4, 8, 16  # of a clip
CLIP_SECONDS = FRAMES / FPS
STORED_FPS = 24


def stripes(frames, speed):
    mp4 = io.BytesIO()
    with av.open(mp4, "w", "mp4") as file:
        stream = file.add_stream("libx264", STORED_FPS, {"g": "12"}, width=64, height=48)
        for number in range(frames):
            row = 128 + 100 * np.sin((np.arange(64) - speed * number) / 4)
            pixels = np.tile(row.astype(np.uint8), (48, 1))
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")))
        file.mux(stream.encode())
    return mp4.getvalue()


def pack(url, videos=40):
    """MP4 files of one to four seconds, each with its length and its class."""
    generator = np.random.default_rng(0)
    with shardscope.ShardWriter(url, shard_samples=10, overwrite=True) as writer:
        for number in range(videos):
            frames, label = int(generator.integers(STORED_FPS, 4 * STORED_FPS)), number % 2
            mp4 = stripes(frames, speed=2 if label else -2)
            writer.write({"mp4": mp4, "json": {"seconds": frames / STORED_FPS}, "cls": label})


def clips(sample):
    for number in range(int(sample["json"]["seconds"] / CLIP_SECONDS)):
        start = number * CLIP_SECONDS
        pixels = shardscope.video.load(sample["mp4"], FRAMES, fps=FPS, size=SIZE, start=start)
        yield {"key": sample["__key__"], "start": start, "pixels": pixels, "label": sample["cls"]}


def batches(url, workers=2):
    dataset = shardscope.StreamingDataset(url, shuffle=True, decode=True)  # which leaves an MP4 as bytes
    return shardscope.DataLoader(dataset.flat_map(clips), batch_size=16, num_workers=workers)


def train(loader, epochs=5):
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(
        nn.Conv3d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.05), []
    for _ in range(epochs):
        for batch in loader:
            inputs = batch["pixels"].permute(0, 4, 1, 2, 3) / 128 - 1
            loss = nn.functional.cross_entropy(model(inputs), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="a folder or an s3:// prefix, where the data is written first")
    url = parser.parse_args().url
    pack(url)
    losses = train(batches(url))
    print(f"The loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps.")
