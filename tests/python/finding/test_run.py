"""`python -m wholestep run` is `python`, but for the steps that it compiles."""

import os
import pty
import signal
import subprocess
import sys
import textwrap

import pytest
from support.processes import environment_for_tests

TRAINING = """
import torch
from torch import nn

def train(model, turns=30, batches=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in batches or [torch.ones(2, 3)] * turns:
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model
"""
RUN = "-m", "wholestep", "run"


def python(folder, *arguments, stdin="", **settings):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=environment_for_tests() | settings,
        input=stdin,
        capture_output=True,
        text=True,
        timeout=120,
    )
    return done.returncode, done.stdout, done.stderr


def write(path, *texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(map(textwrap.dedent, texts)), "utf-8")


REPORT = """
import os, sys
print(__name__, globals().get("__file__"), __package__, sys.argv, sys.path, sys.flags)
print(sorted(os.environ.items()))
print("torch" in sys.modules, getattr(sys.modules.get("sitecustomize"), "MARK", None), sys.stdin.read())
sys.exit(3)
"""


@pytest.mark.parametrize(
    ("options", "program"),
    [
        ((), ("a folder/script.py", "--explain", "-h", "")),
        (("-uB", "-W", "error"), ("-m", "package.module", "x")),
        ((), ("package",)),
        ((), ("-c", REPORT, "x")),
        ((), ("missing.py",)),
    ],
)
def test_a_program_starts_as_under_python(options, program, tmp_path):
    for name in ("a folder/script.py", "package/module.py", "package/__main__.py"):
        write(tmp_path / name, REPORT)
    write(tmp_path / "own" / "sitecustomize.py", "MARK = 7")
    path = os.pathsep.join(filter(None, [str(tmp_path / "own"), environment_for_tests().get("PYTHONPATH")]))
    for settings in ({}, {"PYTHONPATH": path}):
        plain = python(tmp_path, *options, *program, stdin="typed", **settings)
        assert python(tmp_path, *options, *RUN, *program, stdin="typed", **settings) == plain


@pytest.mark.parametrize("arguments", [(), ("--explain", "no/folder.html", "x.py"), ("--unknown", "x.py")])
def test_a_bad_command_says_so(arguments, tmp_path):
    status, _, errors = python(tmp_path, *RUN, *arguments)
    assert status == 2 and "usage: python -m wholestep run" in errors


@pytest.mark.parametrize(
    ("ending", "status"), [("raise KeyError(7)", 1), ("signal.raise_signal(2)", -signal.SIGINT)]
)
def test_a_script_dies_in_the_middle_of_a_step_as_under_python(ending, status, tmp_path):
    script = f"""
    import atexit, os, signal
    os.environ["OMP_NUM_THREADS"] = "1"
    import torch
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    atexit.register(lambda: print(torch.get_num_threads(), f"{{loss:.4f}} {{model.bias.grad.item():.4f}}"))
    for turn in range(20):
        loss = model(torch.ones(3)).sin().sum()
        loss.backward()
        if turn == 19:
            {ending}
        optimizer.step()
    """
    write(tmp_path / "script.py", script)
    plain = python(tmp_path, "script.py")
    assert python(tmp_path, *RUN, "--explain", "page.html", "script.py", WHOLESTEP_INTERPRET="1") == plain
    assert plain[0] == status and "training step" in (tmp_path / "page.html").read_text("utf-8")


def test_workers_are_forked_and_spawned(tmp_path):
    script = """
    import multiprocessing

    def work(seed):
        torch.manual_seed(seed)
        return f"{train(nn.Linear(3, 1), 14).bias.item():.5f}"

    if __name__ == "__main__":
        import wholestep.testing
        model = nn.Linear(3, 1)
        for _ in range(2):
            train(model, batches=torch.utils.data.DataLoader(torch.ones(40, 3), 2, num_workers=1))
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                assert pool.map(work, [0]) == [work(0)]
        print("done")
    """
    write(tmp_path / "script.py", TRAINING, script)
    assert python(tmp_path, *RUN, "script.py", WHOLESTEP_INTERPRET="1") == (0, "done\n", "")


def test_a_terminal_gets_one_line_at_the_end(tmp_path):
    write(
        tmp_path / "script.py",
        "import wholestep",
        TRAINING,
        "torch.use_deterministic_algorithms(True)\ntrain(nn.Linear(3, 1))",
    )
    ours, theirs = pty.openpty()
    subprocess.run(
        [sys.executable, *RUN, "script.py"],
        cwd=tmp_path,
        env=environment_for_tests(),
        stderr=theirs,
        check=True,
    )
    os.close(theirs)
    last = os.read(ours, 10_000).decode().splitlines()[-1]
    os.close(ours)
    assert (
        last.startswith("wholestep: compiled 1 graph") and "script.py:8" in last and "x eager's speed" in last
    )


def test_under_torchrun_the_reduction_is_in_the_graph(tmp_path):
    script = """
    import time
    import torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = train(nn.parallel.DistributedDataParallel(nn.Linear(3, 2)), batches=list(torch.randn(30, 4, 3)))
    weights = [torch.empty(2, 3) for _ in range(2)]
    dist.all_gather(weights, model.module.weight.detach())
    assert torch.equal(*weights)
    if dist.get_rank() == 0:
        print(f"{weights[0].sum():.5f}")
    dist.destroy_process_group()
    time.sleep(1)  # PyTorch aborts if Python exits before gloo's threads have let go of their tensors
    """
    write(tmp_path / "script.py", TRAINING, script)
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    )
    plain = python(tmp_path, *torchrun, "script.py", GLOO_SOCKET_IFNAME="lo")
    ours = python(tmp_path, *torchrun, *RUN, "--explain", "page.html", "script.py", GLOO_SOCKET_IFNAME="lo")
    assert ours[0] == 0 and float(ours[1]) == pytest.approx(float(plain[1]), abs=1e-4), ours[2]
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "1 graph, 0 breaks" in page and "1 update" in page
