"""A speech recognizer on utterances of many lengths, which `bucket` batches with little padding.

python examples/train_speech.py s3://bucket/speech

The speech is made up, so that nothing is downloaded: each letter is a tone.
"""

import argparse
import io

import numpy as np
import soundfile
import torch

import shardscope

RATE = 16_000
BATCH_SECONDS = 16  # of sound in a batch, with its padding
WINDOW = 400  # samples for each step of the model
LETTERS = "abcde"


def pack(url, utterances=200):
    """FLAC files at several rates, with their transcripts."""
    generator = np.random.default_rng(0)
    with shardscope.ShardWriter(url, shard_samples=50, overwrite=True) as writer:
        for _ in range(utterances):
            rate = int(generator.choice([8000, 22_050, 48_000]))
            letters = generator.integers(len(LETTERS), size=generator.integers(2, 20))
            phases = 2 * np.pi * np.arange(rate // 20) / rate
            tones = np.sin(400 * (letters[:, None] + 1) * phases) / 2
            flac = io.BytesIO()
            soundfile.write(flac, np.pad(tones, ((0, 0), (0, rate // 20))).ravel(), rate, format="FLAC")
            writer.write({"flac": flac.getvalue(), "txt": "".join(LETTERS[at] for at in letters)})


def to_utterance(sample):
    letters = [1 + LETTERS.index(letter) for letter in sample["txt"].decode()]  # 0 is CTC's blank
    return {"waveform": shardscope.audio.load(sample["flac"], RATE), "letters": letters}


def seconds(utterance):
    return len(utterance["waveform"]) / RATE


def padded(utterances):
    batch = {}
    for field in ("waveform", "letters"):
        rows = [torch.as_tensor(utterance[field]) for utterance in utterances]
        batch[field] = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        batch[f"{field}_lengths"] = torch.tensor([len(row) for row in rows])
    return batch


def batches(url, workers=2):
    dataset = shardscope.StreamingDataset(url, shuffle=True).map(to_utterance).bucket(seconds, BATCH_SECONDS)
    return shardscope.DataLoader(dataset, num_workers=workers, collate_fn=padded)


def train(loader, epochs=5):
    torch.manual_seed(0)
    model = torch.nn.Linear(WINDOW // 2 + 1, 1 + len(LETTERS))
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.1), []
    for _ in range(epochs):
        for batch in loader:
            spectra = torch.fft.rfft(batch["waveform"].unfold(1, WINDOW, WINDOW)).abs().log1p()
            loss = torch.nn.functional.ctc_loss(
                model(spectra).log_softmax(2).transpose(0, 1),
                batch["letters"],
                batch["waveform_lengths"] // WINDOW,
                batch["letters_lengths"],
            )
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
