"""Saved steps: loading them, damage to them, and their C projects."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import format_1_step
import pytest
import safetensors.torch
import torch
from support.processes import run_python
from torch.testing import assert_close
from workloads import WORKLOADS

import wholestep

ROOT = Path(__file__).parents[3]
FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_workloads_follow_eager_in_a_new_process(tmp_path):
    expected = {}
    for name in "input_adam", "tabular", "cnn", "resnet20", "gpt":
        step, batch = WORKLOADS[name][1]()
        batches = [batch() for _ in range(2)] * 2
        wholestep.export(step, *batches[0]).save(tmp_path / name)
        torch.save(batches, tmp_path / name / "batches.pt")
        expected[name] = [step(*arguments).item() for arguments in batches]
    source = f"""
        import json, pathlib, torch, warnings, wholestep
        warnings.simplefilter("error")
        losses = {{}}
        for folder in pathlib.Path({str(tmp_path)!r}).iterdir():
            step = wholestep.load(folder)
            losses[folder.name] = [step(*batch).item() for batch in torch.load(folder / "batches.pt")]
        print(json.dumps(losses))
    """
    assert_close(json.loads(run_python(source).stdout), expected, rtol=1e-3, atol=0)


def test_format_1_still_means_the_same():
    model, optimizer, eager = format_1_step.build()
    loaded = wholestep.load(FORMAT_1)
    model.load_state_dict(loaded.state_dict()["model"])
    loaded.set(lr=0.2)
    optimizer.param_groups[0]["lr"] = 0.2
    outcomes = []
    for step in loaded, eager:
        torch.manual_seed(1)
        calls = [format_1_step.arguments() for _ in range(3)]
        outcomes.append([(step(*args, **kwargs), kwargs) for args, kwargs in calls])
    assert_close(*outcomes, rtol=1e-5, atol=1e-5)
    assert_close(loaded.state_dict()["optimizer"]["state"], optimizer.state_dict()["state"])


def test_the_format_has_no_operator_that_is_undocumented():
    """A new row in ops.h reaches saved graphs, so it becomes part of the format."""
    table = (ROOT / "src/ir/ops.h").read_text()
    rows = re.sub(r"#define WS_MARKERS.*?\n\n", "", table, flags=re.DOTALL)
    saved = set(re.findall(r'X\(\w+, "(\w+)", -?\d, ', rows)) - {"scalar", "delegate", "result"}
    assert len(saved) >= 60
    assert saved <= set(re.findall(r"`(\w+)`", (ROOT / "docs/export-format.md").read_text()))


# Damage


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "saved")


def edit_graph(folder, pattern, replacement):
    """As one who knows how to make the checksum match."""
    body = (folder / "graph.txt").read_bytes().rpartition(b"sha256 ")[0]
    body, count = re.subn(pattern.encode(), replacement.encode("latin-1"), body, count=1)
    assert count
    (folder / "graph.txt").write_bytes(body + f"sha256 {hashlib.sha256(body).hexdigest()}\n".encode())


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("graph 1", "graph 2", "format version 2, and this wholestep reads up to 1"),
        ("wholestep", "\x80\x04pickle", "does not start as a wholestep graph"),
        (" relu ", " system ", r"line \d+ has an operator that this wholestep does not know"),
        (" relu ", " delegate ", "an operator that this wholestep does not know"),
        (r"\(v0,v1\)", "(v0,v900)", "reads a node that is not before it"),
        (r"(v4 view .*)\{0,", r"\1{50,", "v4 breaks the rules of view"),
        (r"\[2,2,3,3\]", "[99999,99999,3,3]", r"2\^31 elements"),
        (r"\{2,9\} integers", "{9,2} integers", "invalid distribution"),
        (r"(v0 input .*)\{0\}", r"\1{1}", "differs from its tensor"),
        ("model.0.bias\n", "model.0.bias\xff\n", "utf-8"),
        ("python ", "python " + "[" * 100_000, "Python interface is malformed"),
        (r'"tensor":\["x"\]', '"tensor":["y"]', "its arguments are not the graph's"),
        (r'\["model.0.bias"\]', '["model.0.bias",[3],[1],0]', "Python interface is malformed"),
        (r'\{"tuple"', '{"eval"', "unknown kind of container"),
    ],
    ids=lambda text: ascii(text[:20]),
)
def test_a_malformed_graph_is_refused(folder, pattern, replacement, message):
    edit_graph(folder, pattern, replacement)
    with pytest.raises(ValueError, match=f"cannot load .*graph.txt: .*{message}"):
        wholestep.load(folder)


@pytest.mark.parametrize("name", ["graph.txt", "state.safetensors"])
def test_a_truncated_edited_or_missing_file_is_refused(folder, name):
    whole = (folder / name).read_bytes()
    for length in [*range(0, len(whole), len(whole) // 50), len(whole) - 2]:
        (folder / name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{name}: it (is truncated|does not start)"):
            wholestep.load(folder)
    (folder / name).write_bytes(whole[:-100] + bytes([whole[-100] ^ 1]) + whole[-99:])
    with pytest.raises(ValueError, match=f"{name}: it has been edited or damaged"):
        wholestep.load(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        wholestep.load(folder)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text + b"\n",
        lambda text: text[:-1],
    ],
)
def test_a_graph_loads_as_editors_save_it(folder, resave):
    before = str(wholestep.load(folder))
    (folder / "graph.txt").write_bytes(resave((folder / "graph.txt").read_bytes()))
    assert str(wholestep.load(folder)) == before


def test_a_huge_graph_is_refused_unread(folder):
    os.truncate(folder / "graph.txt", 1 << 34)
    with pytest.raises(ValueError, match="larger than the limit of 64 MiB"):
        wholestep.load(folder)


def test_the_state_may_come_from_elsewhere_if_it_fits(folder):
    path = folder / "state.safetensors"
    state = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(state | {"model.0.bias": torch.ones(2), "other": torch.ones(1)}, path)
    assert wholestep.load(folder).state_dict()["model"]["0.bias"].tolist() == [1, 1]
    safetensors.torch.save_file(state | {"model.0.bias": torch.ones(3)}, path)
    with pytest.raises(ValueError, match=r"model.0.bias must have shape \[2\], not \[3\]"):
        wholestep.load(folder)
    del state["model.0.bias"]
    safetensors.torch.save_file(state, path)
    with pytest.raises(ValueError, match=r"it lacks model\.0\.bias"):
        wholestep.load(folder)


# Saving


def test_saving_replaces_an_export_whole_and_keeps_other_files(folder, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    step = wholestep.export(lambda x: x + 1, torch.ones(1))
    with monkeypatch.context() as patch:
        patch.setattr(safetensors.torch, "save_file", lambda *_: os.stat("/nonexistent/disk"))
        with pytest.raises(FileNotFoundError):
            step.save(folder)
    assert "model" in wholestep.load(folder).state_dict()
    step.save(folder)
    assert wholestep.load(folder).state_dict() == {}
    assert (folder / "notes.txt").read_text() == "mine" and list(folder.parent.iterdir()) == [folder]


def test_saving_under_a_new_name_leaves_no_old_sources(folder):
    wholestep.load(folder).save(folder)
    (folder / "copy.h").write_bytes((folder / "step.h").read_bytes())
    (folder / "mine.c").write_text("mine")
    wholestep.load(folder).save(folder, name="net")
    assert {path.name for path in folder.glob("*.[ch]")} == {
        "net.h",
        "net.c",
        "example.c",
        "copy.h",
        "mine.c",
    }


def test_a_path_may_start_at_the_home_folder(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    wholestep.load(f"~/{folder.name}").save("~/again")
    assert (folder.parent / "again" / "graph.txt").is_file()


def test_saving_refuses_a_foreign_folder_and_a_bad_name(tmp_path):
    (tmp_path / "example.c").write_text("mine")
    step = wholestep.export(lambda x: x + 1, torch.ones(1))
    with pytest.raises(FileExistsError, match="holds no saved step"):
        step.save(tmp_path)
    with pytest.raises(ValueError, match="lower-case C identifier"):
        step.save(tmp_path / "new", name="a); b(")
    assert [path.name for path in tmp_path.iterdir()] == ["example.c"]


# The C project


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)


def build(folder, *options):
    """With a C compiler and libm alone."""
    sources = folder / "net.c", folder / "example.c"
    result = run(
        os.environ.get("CC", "cc"), *sources, *options, "-Wno-psabi", "-lm", "-o", folder / "example"
    )
    assert (result.returncode, result.stderr) == (0, "")
    return folder / "example"


def test_the_c_project_rounds_products_whatever_it_is_built_with(tmp_path):
    x = torch.randn(64)
    wholestep.export(lambda a, b: (a * 255 - b * 255).abs().sum(), x, x.clone()).save(tmp_path, name="net")
    (tmp_path / "batches").write_bytes(x.numpy().tobytes() * 2)
    result = run(
        build(tmp_path, "-O2", "-march=native"), tmp_path / "state.safetensors", 1, tmp_path / "batches"
    )
    assert float(result.stdout.partition("=")[2]) == 0


def test_the_c_project_trains_as_eager_does_and_checks_its_input(tmp_path):
    name = '*/ "; #error ??/ %n \\ \n mystep @ é'
    weights = {name: torch.randn(4, 3, requires_grad=True)}
    optimizer = torch.optim.Adam(weights.values(), 0.1)

    def step(inputs, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(inputs[name] @ weights[name], y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    batches = [(torch.randn(5, 4), torch.randint(3, [5])) for _ in range(4)]
    wholestep.export(step, {name: batches[0][0]}, batches[0][1]).save(tmp_path, name="net")
    example, state = build(tmp_path, "-fsanitize=address,undefined"), tmp_path / "state.safetensors"
    data = [*batches, (batches[0][0], torch.full([5], 3))]
    (tmp_path / "batches").write_bytes(b"".join(x.numpy().tobytes() for batch in data for x in batch))
    assert run(example, state, 5, tmp_path / "batches").stderr == "a value is out of range\n"

    result = run(example, state, 4, tmp_path / "batches", state)
    assert (result.returncode, result.stderr) == (0, "")
    losses = [float(line.partition("=")[2]) for line in result.stdout.splitlines()]
    assert_close(losses, [step({name: x}, y).item() for x, y in batches], rtol=1e-5, atol=0)
    trained = wholestep.load(tmp_path).state_dict()
    assert_close(trained.pop("optimizer")["state"], optimizer.state_dict()["state"])
    assert_close(list(trained.values()), [weights[name].detach()])

    whole = state.read_bytes()
    damaged = [whole[:length] for length in range(0, len(whole), 29)]
    damaged += [
        whole[:-1] + bytes([whole[-1] ^ 1]),
        whole.replace(b"[4,3]", b"[3,4]"),
        whole.replace(b"eps", b"ape"),
    ]
    for contents in damaged:
        state.write_bytes(contents)
        assert re.fullmatch("the state file.*\n", run(example, state).stderr)


def test_the_c_generator_has_the_right_distributions(tmp_path):
    def step():
        fills = ("bernoulli_", 0.3), ("exponential_", 2), ("geometric_", 0.4), ("log_normal_", 0, 0.5)
        fills += ("normal_", 1, 2), ("uniform_", -1, 3), ("random_", 2, 9)
        drawn = [getattr(torch.empty(100_000), name)(*parameters) for name, *parameters in fills]
        drawn += [torch.empty(100_000).cauchy_(1, 2).atan(), torch.randperm(100_000).diff() / 50_000]
        return [moment for x in drawn for moment in (x.mean(), x.std())]

    wholestep.export(step).save(tmp_path, name="net")
    command = build(tmp_path), tmp_path / "state.safetensors", 2
    output = run(*command).stdout
    first, second = ([float(x) for x in re.findall(r"=(\S+)", line)] for line in output.splitlines())
    assert_close(first, [x.item() for x in step()], rtol=0, atol=0.04)
    assert first != second and run(*command).stdout == output


def test_the_example_trains_in_c_to_eagers_accuracy(tmp_path):
    result = run(sys.executable, ROOT / "examples/digits_export.py", tmp_path / "digits")
    assert result.returncode == 0 and "[-W" not in result.stderr, result.stderr
    in_c, eager = (float(x) for x in re.findall(r"accuracy +([\d.]+)%", result.stdout))
    assert in_c > 95 and abs(in_c - eager) < 0.6
