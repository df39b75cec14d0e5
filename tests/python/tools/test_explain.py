"""wholestep.explain, as text and as a page, and the kernels that it names in torch.profiler."""

import html.parser
import os
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.steps import varying
from torch import nn

import wholestep
from wholestep.capture import reasons


def place(function, text):
    """The file and line, within the function, where this text stands."""
    filename, first = function.__code__.co_filename, function.__code__.co_firstlineno
    lines = Path(filename).read_text().splitlines()
    return f"{filename}:{next(n for n in range(first, len(lines)) if text in lines[n - 1])}"


def trainer(make_optimizer=torch.optim.Adam):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))
    optimizer = make_optimizer(model.parameters())

    def step(x):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), x[:, :4])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return wholestep.compile(step)


@pytest.fixture(scope="module")
def trained():
    step = trainer()
    for _ in range(6):
        step(torch.randn(32, 8))
    return step


def test_explain_gives_the_graph_its_optimizer_memory_and_time(trained):
    text = wholestep.explain(trained)
    assert "1 graph, 0 breaks, 0 delegated operators" in text
    assert "Graph 1 of call 3: compiled" in text
    assert f"{place(trainer, 'optimizer.step')}: Adam: one fused update, which writes 16 tensors" in text
    assert "848 bytes of gradients outlive the graph" in text  # 212 parameters
    assert "overwrites 2.56 kB" in text  # those, their moments and four counters
    shares = re.search(r"at best: forward (\d+)%, backward (\d+)%, update (\d+)%", text).groups()
    assert sum(map(int, shares)) in (99, 100, 101)
    assert repr(text) == str(text)


def test_explain_says_what_it_can_before_anything_is_compiled():
    step = trainer(torch.optim.RMSprop)
    assert "none yet" in wholestep.explain(step)
    step(torch.randn(32, 8))
    text = wholestep.explain(step)
    assert "Graph 1 of call 1: interpreted" in text
    assert re.search(r"RMSprop: \d+ operators, fused like any others", text)


def test_explain_gives_each_break_and_delegate_with_its_line_and_a_remedy():
    def step(x):
        for _ in range(3):
            x = x * x.exp().sum().item()
        return torch.special.bessel_j0(x)

    compiled = wholestep.compile(step)
    compiled(torch.rand(3) / 10)
    text = wholestep.explain(compiled)
    assert f"{place(step, '.item()')}: item needs a value that the step computes (3 times)" in text
    assert "| x = x * x.exp().sum().item()\n    Read it after" in text
    assert f"{place(step, 'bessel')}: aten.special_bessel_j0.default" in text


@pytest.mark.parametrize(
    ("x", "options", "line", "cause"),
    [
        (torch.ones(4, 5), {}, "sin", "sin was given float32[2, 5], where it had float32[2, 3]"),
        (torch.ones(4, 3).double(), {}, "sin", "sin was given float64[2, 3]"),
        (torch.ones(3, 4).t(), {}, "sin", "sin was given strides [1, 4], where it had [3, 1]"),
        (torch.ones(4, 3), {"doubles": True}, "cos", "the step went on to cos"),
        (torch.ones(4, 3), {"kept": []}, "sin", "the result of sin now outlives the graph"),
    ],
)
def test_explain_gives_the_cause_of_a_recompile(x, options, line, cause):
    step = wholestep.compile(varying)
    for _ in range(3):
        step(torch.ones(4, 3))
    for _ in range(3):
        step(x, **options)
    assert wholestep.stats(step).compiles == 2
    assert f"Recompiles\n  {place(varying, f'.{line}()')}: {cause}" in wholestep.explain(step)


def test_a_backward_after_a_break_keeps_the_lines_of_its_forward():
    weight = torch.ones(8, 8, requires_grad=True)

    def step(x):
        loss = (x @ weight).mean()
        if loss > 0:
            return torch.autograd.grad(loss, weight)

    compiled = wholestep.compile(step)
    for rows in (4, 4, 4, 3):
        compiled(torch.ones(rows, 8))
    text = wholestep.explain(compiled)
    assert f"{place(step, '@')}: the gradient of " in text
    assert "constant" not in text
    assert "forward 0%, backward 100%" in text


def test_explain_names_the_line_that_keeps_python_running(capsys):
    def step(x):
        print("a step")
        return x.sin()

    compiled = wholestep.compile(step)
    for _ in range(6):
        compiled(torch.ones(3))
    assert f"Why Python is not skipped\n  {place(step, 'print')}: " in wholestep.explain(compiled)


@pytest.mark.filterwarnings("ignore:wholestep")
def test_explain_says_why_a_build_failed(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    step = wholestep.compile(varying)
    for _ in range(3):
        step(torch.ones(4))
    assert re.search(r"Failed builds\n.*no-such-compiler", wholestep.explain(step))


def test_explain_says_why_a_graph_never_repeats():
    def repeated(x, times):
        for _ in range(times):
            x = x.sin()
        return x

    step = wholestep.compile(repeated)
    for times in range(1, 21):
        step(torch.ones(30), times)
    text = wholestep.explain(step)
    assert "ran eagerly, since its graph does not repeat" in text
    assert f"{place(repeated, '.sin()')}: the step went on to sin" in text


def test_a_path_that_a_warm_step_takes_now_and_then_gets_its_lines():
    step = wholestep.compile(varying)
    for call in range(1, 21):
        step(torch.ones(4, 3), doubles=call % 5 == 0)
    assert f"{place(varying, '.cos()')}: the step went on to cos" in wholestep.explain(step)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_draws_each_phase_holds_the_code_and_fetches_nothing(trained, tmp_path):
    explanation = wholestep.explain(trained)
    explanation.save(tmp_path / "step.html")
    page = Page(tmp_path / "step.html")
    boxes = {
        attributes["class"].split()[1]
        for tag, attributes in page.tags
        if tag == "span" and "title" in attributes
    }
    assert boxes == {"forward", "backward", "update"}
    rows = {f"#{attributes['id']}" for tag, attributes in page.tags if tag == "tr" and "id" in attributes}
    assert f"Kernels      {len(rows)}, of" in explanation
    assert {attributes.get("href", attributes.get("src")) for _, attributes in page.tags} == {None, *rows}
    assert "clip_grad_norm_" in page.text
    assert "#include <" in page.text


def test_a_users_names_and_source_stay_text(tmp_path):
    markup = '"><img src=x><script>alert(1)</script>'
    path = tmp_path / os.fsdecode(b"<img src=x>\x1b[2J\xff.py")
    path.write_text(f"def step(x):\n    return x * x.exp().sum().item()  # {markup}\n")
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["step"].__qualname__ = f"</title>{markup}"
    step = wholestep.compile(names["step"])
    for _ in range(3):
        step(torch.ones(3))
    explanation = wholestep.explain(step)
    assert r"<img src=x>\x1b[2J\udcff.py:2" in explanation
    explanation.save(str(tmp_path / "step.html"))
    page = Page(tmp_path / "step.html")
    assert not {"img", "script"} & {tag for tag, _ in page.tags}
    assert page.text.count(markup) >= 3


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
def test_each_kernel_is_a_range_of_the_profiler(trained):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            trained(torch.randn(32, 8))
    kernels = [event for event in profile.key_averages() if event.key.startswith("wholestep::kernel")]
    assert f"Kernels      {len(kernels)}, of" in wholestep.explain(trained)
    assert {event.count for event in kernels} == {3}
    assert any("linear" in event.key and event.cpu_time_total > 0 for event in kernels)


def test_every_reason_has_a_text_of_its_own_and_advice():
    texts = [reasons.text_of(reason, "call", "cause") for reason in vars(reasons.Reason).values()]
    assert len(set(texts)) == len(texts) > 20
    assert all(text.advice.endswith(".") and "{" not in text for text in texts)
