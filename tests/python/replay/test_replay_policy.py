"""When a step is watched and replayed, what it says if not, and what replay leaves alone."""

import cProfile
import gc
import pstats
import signal
import sys
import threading
import weakref

import pytest
import torch
from support.eager import assert_agrees
from support.replaying import WARM, X, learner, warm
from torch import nn

import wholestep


def warmed(function, *args):
    step = wholestep.compile(function)
    warm(step, *args, calls=WARM + 1)
    assert step._replays, step._replay_refusal
    return step


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD, torch.optim.RMSprop])
def test_a_schedule_and_new_batches_need_no_new_watch(kind):
    def body(jit):
        weight, optimizer, train = learner(kind)
        step = jit(train)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=0.01, total_steps=30)
        for _ in range(20):
            step(torch.randn(4))
            schedule.step()
        return weight

    step = assert_agrees(body).step
    assert step._replays >= 16, step._replay_refusal
    assert step._watches <= 2


def test_a_fresh_input_with_a_fresh_optimizer_needs_no_new_watch():
    def train(point, optimizer):
        optimizer.zero_grad()
        (point * X).square().sum().backward()
        optimizer.step()

    def body(jit):
        step, seen = jit(train), []
        for attempt in range(5):
            point = torch.randn(4, requires_grad=True)
            optimizer = torch.optim.Adam([point], lr=0.1 + attempt)
            warm(step, point, optimizer)
            seen.append((point, optimizer.state_dict()))
        return seen

    step = assert_agrees(body).step
    assert step._calls - step._replays <= WARM + 1


def test_a_float_argument_needs_no_new_watch():
    step = warmed(lambda gain: X * (1 - gain) + gain, 0.125)
    for gain in (0.0, 1.0, -3.5):
        torch.testing.assert_close(step(gain), X * (1 - gain) + gain)
    assert step._watches == 1


def test_a_counter_replays_from_its_first_few_calls():
    def body(jit):
        module = nn.Module()
        module.calls = 0

        @jit
        def step(epoch):
            module.calls += 1
            return X * (module.calls / 1000 if module.calls % 100 else 2.0) + epoch

        return [step(call // 3) for call in range(300)], module.calls

    step = assert_agrees(body).step
    assert step._replays > 285


def test_a_step_whose_guards_keep_failing_stops_being_watched():
    tag, watches = "", []
    step = wholestep.compile(lambda: X * len(tag[:1]))
    for call in range(200):
        tag = str(call)
        step()
        watches.append(step._watches)
    assert watches[50] == watches[-1] < 30
    assert "keep" in step._replay_refusal.reason
    assert step._replay_refusal.filename == __file__


def test_a_refusal_names_the_call_and_the_line(capsys):
    def function():
        print("working")
        return X * 2

    step = wholestep.compile(function)
    warm(step, calls=50)
    reason, filename, line = step._replay_refusal
    assert "print" in reason
    assert (filename, line) == (__file__, function.__code__.co_firstlineno + 1)
    assert capsys.readouterr().out == "working\n" * 50
    assert step._watches < 10


def test_the_switch(monkeypatch):
    monkeypatch.setenv("WHOLESTEP_REPLAY", "0")
    step = wholestep.compile(lambda: X * 2)
    warm(step, calls=10)
    assert (step._watches, step._replays) == (0, 0)


def test_no_object_of_the_user_is_kept_alive():
    def train(model, optimizer, x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    model, x = nn.Linear(4, 2), X.clone()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = warmed(train, model, optimizer, x)
    references = [weakref.ref(one) for one in (model, optimizer, x, model.weight, x.untyped_storage())]
    del model, optimizer, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 5
    assert step._replays


def test_replays_leak_nothing():
    weight, optimizer, train = learner(torch.optim.Adam)
    step = warmed(lambda x: {"loss": train(x), "view": x[1:]}, X)
    watched = X, weight, optimizer, optimizer.param_groups[0]["lr"]
    gc.collect()
    before = list(map(sys.getrefcount, watched)), sys.getallocatedblocks()
    for _ in range(2000):
        step(X)
    gc.collect()
    assert list(map(sys.getrefcount, watched)) == before[0]
    assert sys.getallocatedblocks() < before[1] + 200


def doubled():
    return X * 2


def test_a_trace_function_sees_every_call_and_stays_installed():
    lines = []

    def trace(frame, event, _):
        if frame.f_code is doubled.__code__ and event != "call":
            lines.append(event)
        return trace

    for step in (warmed(doubled), wholestep.compile(doubled)):
        lines.clear()
        sys.settrace(trace)
        try:
            warm(step, calls=6)
            assert sys.gettrace() is trace
        finally:
            sys.settrace(None)
        assert lines == ["line", "return"] * 6
        replays = step._replays
        warm(step)
        assert step._replays > replays


def test_a_debugger_can_start_in_a_watched_call():
    events = []

    def trace(frame, event, _):
        events.append(event)
        return trace

    def function():
        if starts:
            sys._getframe().f_trace = trace
            sys.settrace(lambda *_: None)
        return X * 2

    step, starts = wholestep.compile(function), False
    warm(step, calls=1)
    starts = True
    try:
        step()
    finally:
        sys.settrace(None)
    assert step._watches == 1
    assert events[-1] == "return"
    assert "opcode" not in events


def test_profilers_see_every_call():
    def function():
        with torch.profiler.record_function("doubling"):
            return doubled()

    step = warmed(function)
    with cProfile.Profile() as profile:
        warm(step, calls=3)
    assert pstats.Stats(profile).get_stats_profile().func_profiles["doubled"].ncalls == "3"
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        warm(step, calls=3)
    assert [event.name for event in profile.events()].count("doubling") == 3


@pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="needs sys.monitoring")
def test_a_monitoring_tool_sees_every_call():
    step, starts, monitoring = warmed(doubled), [], sys.monitoring
    monitoring.use_tool_id(monitoring.COVERAGE_ID, "test")
    monitoring.register_callback(
        monitoring.COVERAGE_ID, monitoring.events.PY_START, lambda code, _: starts.append(code)
    )
    monitoring.set_events(monitoring.COVERAGE_ID, monitoring.events.PY_START)
    try:
        warm(step, calls=3)
    finally:
        monitoring.set_events(monitoring.COVERAGE_ID, 0)
        monitoring.free_tool_id(monitoring.COVERAGE_ID)
    assert starts.count(doubled.__code__) == 3


def test_a_signal_handler_does_not_become_part_of_the_step():
    """A long loop makes the signal likely to land in the watched call. Wherever it lands, it acts once."""
    handled = []

    def function():
        for _ in range(100_000):
            pass
        return X * 2

    step = wholestep.compile(function)
    warm(step, calls=1)
    previous = signal.signal(signal.SIGVTALRM, lambda *_: handled.append(None))
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
        step()
        while not handled:
            pass
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    warm(step)
    assert step._replays
    assert len(handled) == 1


def test_the_collector_is_left_as_it_was():
    warmed(doubled)
    assert gc.isenabled()
    gc.disable()
    try:
        warmed(doubled)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_threads_share_a_step():
    step, wrong = wholestep.compile(lambda x, gain: x * gain), []

    def work(gain):
        x = X + gain
        wrong.extend(gain for _ in range(300) if not torch.equal(step(x, gain), x * gain))

    threads = [threading.Thread(target=work, args=(gain,)) for gain in (1.0, 2.0, 3.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong
    assert step._replays
