import shardscope
from tests.examples.conftest import example


def test_a_recognizer_learns_from_every_utterance_in_batches_with_little_padding(tmp_path):
    speech, url = example("train_speech"), str(tmp_path)
    speech.pack(url, utterances=100)
    batches = list(speech.batches(url, workers=0))
    transcripts = [
        "".join(speech.LETTERS[letter - 1] for letter in row if letter)
        for batch in batches
        for row in batch["letters"].tolist()
    ]
    assert sorted(transcripts) == sorted(
        sample["txt"].decode() for sample in shardscope.StreamingDataset(url)
    )
    sizes = [batch["waveform"].numel() for batch in batches]
    assert max(sizes) <= speech.BATCH_SECONDS * speech.RATE
    assert sum(batch["waveform_lengths"].sum() for batch in batches) / sum(sizes) > 0.85  # about 0.6 unsorted
    losses = speech.train(batches)
    assert losses[-1] < losses[0] / 5
