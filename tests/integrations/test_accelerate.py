from accelerate import Accelerator

import shardscope
from tests.integrations.conftest import KEPT, filtered, on_ranks, steps_counted


def test_states_with_stages_are_merged_and_resume_on_any_ranks(numbers, tmp_path):
    def prepared():
        accelerator = Accelerator()
        return accelerator, accelerator.prepare(shardscope.DataLoader(filtered(numbers, uneven="keep"), 2))

    def resume():
        accelerator, loader = prepared()
        accelerator.load_state(tmp_path / "saved")
        return [number for batch in loader for number in batch.tolist()]

    def save():
        accelerator, loader = prepared()
        batches = iter(loader)
        taken = next(batches).tolist()
        accelerator.save_state(tmp_path / "saved")
        accelerator.wait_for_everyone()
        assert resume() == [number for batch in batches for number in batch.tolist()]
        return taken

    assert sorted(n for each in on_ranks(2, save) + on_ranks(3, resume) for n in each) == KEPT


def test_lost_time_is_summed_over_accumulated_steps_unless_the_user_says_otherwise(numbers):
    def job():
        accelerator = Accelerator(gradient_accumulation_steps=4)
        assert len(list(accelerator.prepare(shardscope.DataLoader(filtered(numbers), 2)))) == 16
        assert steps_counted() == 4
        shardscope.observe(batches_per_step=8)
        list(shardscope.watch(range(16), "said"))
        assert steps_counted() == 2

    on_ranks(1, job)


def test_a_prepare_that_has_changed_gets_a_warning(numbers, warned, monkeypatch):
    def job():
        accelerator, loader = Accelerator(), shardscope.DataLoader(filtered(numbers), 2)
        assert len(list(accelerator.prepare(loader))) == len(KEPT) // 2 and not warned

        changed = {"__name__": "accelerate.accelerator"}
        exec("def prepare(self, loader, placement=None): return loader._is_accelerate_prepared", changed)
        assert changed["prepare"](accelerator, shardscope.DataLoader(filtered(numbers), 2))
        assert "save_state() may lack the loader's place" in warned.pop()

        monkeypatch.delattr("accelerate.state.GradientState._add_dataloader")
        assert len(list(loader)) == len(KEPT) // 2
        assert "accumulate() will not step" in warned.pop()

    on_ranks(1, job)  # Accelerate keeps its settings for the life of a process
