"""Sparse gradients with their optimizers, and sparse matrices, as dense operators on their parts."""

from functools import partial

import pytest
import torch
from support.eager import assert_agrees, assert_replays
from torch import nn, optim

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

OPTIMIZERS = {
    "SGD": optim.SGD,
    "SparseAdam": optim.SparseAdam,
    "SparseAdam maximize": partial(optim.SparseAdam, maximize=True),
    "Adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.2),
}


def repeating_rows():
    return (torch.randint(12, (4, 5)),)


def trainer(table, kind, lookup):
    optimizer = kind(table.parameters(), lr=0.05)

    def step(rows):
        optimizer.zero_grad()
        loss = lookup(table, rows).sin().sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, table.weight, optimizer


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_embedding_that_is_used_twice(name):
    def lookup(table, rows):
        return table(rows) * table(rows.flip(0))

    assert_replays(
        lambda: trainer(nn.Embedding(30, 3, sparse=True), OPTIMIZERS[name], lookup), repeating_rows
    )


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "weighted"])
def test_bags(mode, sparse):
    offsets = torch.tensor([0, 3, 3, 11])

    def lookup(table, rows):
        return table(rows.view(-1), offsets, rows.view(-1) * 0.1 if mode == "weighted" else None)

    def build():
        table = nn.EmbeddingBag(30, 3, mode=mode.replace("weighted", "sum"), sparse=sparse)
        return trainer(table, optim.Adagrad, lookup)

    assert_replays(build, repeating_rows, delegates="_embedding_bag" * sparse)


@pytest.mark.parametrize(
    ("table", "kind"),
    [
        (partial(nn.Embedding, padding_idx=2), optim.SparseAdam),
        (nn.Embedding, partial(optim.SGD, momentum=0.9)),
        (partial(nn.EmbeddingBag, padding_idx=2), optim.SGD),
        (partial(nn.EmbeddingBag, include_last_offset=True), optim.Adagrad),
    ],
)
def test_what_leaves_the_graph_is_still_eagers(table, kind):
    def body(jit):
        step, weight, _ = trainer(table(30, 3, sparse=True), kind, nn.Module.__call__)
        step = jit(step)
        return [(step(*repeating_rows()), weight.detach().clone(), weight.grad.to_dense()) for _ in range(5)]

    assert_agrees(body)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_sparse_matrix_times_a_dense_one(layout):
    def build():
        matrix = torch.randn(7, 7).relu().to_sparse(layout=layout)
        layer = nn.Linear(4, 3)
        optimizer = optim.Adam(layer.parameters())

        def step(x):
            optimizer.zero_grad()
            torch.sparse.mm(matrix, (matrix @ layer(x)).relu()).square().mean().backward()
            optimizer.step()

        return step, layer, optimizer

    assert_replays(build, lambda: (torch.randn(7, 4),))


def test_a_replay_sees_a_sparse_matrix_change():
    def body(jit):
        held, found = [torch.eye(3).to_sparse()], []
        step = jit(lambda x: held[0] @ x + 1)
        for number in range(14):
            if number == 6:
                held[0]._values().mul_(3)
            if number in (8, 11):
                held[0] = torch.randn(3, 3).relu().to_sparse()
            found.append(step(torch.randn(3, 2)))
        return found

    assert_agrees(body)


def test_a_row_outside_the_table_raises_and_changes_nothing():
    def body(jit):
        step, weight, optimizer = trainer(
            nn.Embedding(12, 3, sparse=True), optim.SparseAdam, nn.Module.__call__
        )
        step = jit(step)
        for _ in range(5):
            step(*repeating_rows())
        with pytest.raises(IndexError):
            step(torch.full((4, 5), 12))
        step(*repeating_rows())
        return weight.detach(), optimizer.state[weight]

    assert_agrees(body)
