import pytest

from detector.config import load_config
from detector.training.schedule import Schedule, TimedSchedule


def test_the_stock_schedule_by_hand():
    schedule = Schedule(load_config(["stock"], ["train.epochs=100"]), 10)
    factors = [schedule.lr_factor(schedule.progress(epoch, 0)) for epoch in (0, 3, 50, 100)]
    assert factors == pytest.approx([1 / 30, 1 - 0.03 * 0.99, 0.505, 0.01])
    assert schedule.request(89, 9).mosaic and not schedule.request(90, 0).mosaic


def test_shares_scale_with_the_run():
    overrides = ["schedule.sizes=[0.7,0.7,0.8,1]", "schedule.mosaic_off=25%", "train.imgsz=320", "train.epochs=8"]
    requests = [Schedule(load_config([], overrides), 5).request(epoch, 0) for epoch in range(8)]
    assert [own.size for own in requests] == [224] * 4 + [256] * 2 + [320] * 2
    assert [own.mosaic for own in requests] == [True] * 6 + [False] * 2
    assert [own.flips for own in requests] == [True] * 4 + [False] * 4


@pytest.mark.parametrize(("epochs", "share"), [(20, 0.5), (100, 0.2)])
def test_a_span_of_two_is_the_longer(epochs, share):
    assert Schedule(load_config([], [f"train.epochs={epochs}"]), 5).share("20% or 10") == share


def test_a_timed_schedule_spreads_what_is_left_over_the_time_left(monkeypatch):
    clock = iter([100, 120, 140, 160])
    monkeypatch.setattr("detector.training.schedule.time.monotonic", lambda: next(clock))
    schedule, seen = TimedSchedule(load_config(["stock"]), 10, deadline=160, epochs=20, done=0.5), []
    for epochs in (28, 36, 44):
        schedule.advance(epochs, reserve=10)
        seen.append((schedule.done, schedule.request(epochs, 0).mosaic))
    assert seen == [(pytest.approx(0.7), True), (pytest.approx(0.9), False), (1, False)]


def test_the_time_left_goes_by_pixels():
    config = load_config([], ["train.epochs=4", "train.imgsz=128", "schedule.sizes=[0.5, 1.0]"])
    assert Schedule(config, 10).seconds_left(0, 0.25, 3) == pytest.approx(3 + 12 + 12)
