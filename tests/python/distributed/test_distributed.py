"""Runs rank_scenarios.py on two and on four ranks. Each group of ranks starts once, for all its scenarios."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import rank_scenarios
from support.processes import environment_for_tests

ON_FOUR = (
    "averaging accumulation_in_one_call buffers_and_channels_last unused_parameters "
    "short_batches_keep_float32_ranks_identical ranks_run_in_different_ways a_dead_rank"
).split()
CASES = [(2, name) for name in rank_scenarios.SCENARIOS] + [(4, name) for name in ON_FOUR]


@pytest.fixture(scope="module", autouse=True)
def on_loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        yield


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    chosen = [item.callspec.params for item in request.session.items if item.originalname == "test_scenario"]
    folders = {}
    for ranks in {case["ranks"] for case in chosen}:
        folders[ranks] = tmp_path_factory.mktemp("ranks")
        names = [case["name"] for case in chosen if case["ranks"] == ranks]
        subprocess.run(
            [sys.executable, rank_scenarios.__file__, str(ranks), folders[ranks], *names],
            env=environment_for_tests(),
            check=True,
        )
    return folders


@pytest.mark.parametrize(("ranks", "name"), CASES)
def test_scenario(outcomes, ranks, name):
    for rank in range(ranks):
        outcome = (outcomes[ranks] / f"{name}.{rank}").read_text()
        assert outcome == "passed", f"rank {rank}: {outcome}"


def test_the_torchrun_example():
    example = Path(__file__).parents[3] / "examples" / "data_parallel.py"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = subprocess.run([*launcher, "--nproc-per-node", "2", example], capture_output=True, text=True)
    found = re.search(r"accuracy (.*)%; graphs 1, breaks 0", result.stdout)
    assert found and float(found[1]) > 85, result.stdout + result.stderr
