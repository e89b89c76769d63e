import shardscope
from tests.examples.conftest import example


def test_a_classifier_learns_the_direction_from_every_clip_of_every_video(tmp_path):
    video, url = example("train_video"), str(tmp_path)
    video.pack(url, videos=12)
    batches = list(video.batches(url, workers=0))
    clips = [clip for batch in batches for clip in zip(batch["key"], batch["start"].tolist(), strict=True)]
    assert sorted(clips) == [
        (sample["__key__"], half / 2)
        for sample in shardscope.StreamingDataset(url, decode=True)
        for half in range(int(2 * sample["json"]["seconds"]))
    ]
    assert batches[0]["pixels"].shape == (16, 4, 16, 16, 3)
    assert max(video.train(batches, epochs=8)[-3:]) < 0.2  # guessing gives 0.69
