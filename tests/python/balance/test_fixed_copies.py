"""A placement that lists an expert on several ranks."""

import pytest
import torch

from shuttle_ep import ExpertParallel
from tests.python.harness.balance import Experts, OneProcess, check_layer, close, skewed_ids
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.pool import on_ranks
from tests.python.harness.training import HIDDEN

PLACEMENT = [0, (2, 0, 1), [1], {0, 2}, 0]
HELD = [[0, 1, 3, 4], [1, 2], [1, 3], []]


def make_layer(rank, comm, placement=PLACEMENT, **options):
    module = Experts(rank.device, HELD[rank.index])
    return ExpertParallel(comm, module, 5, placement=placement, **options)


@pytest.mark.parametrize("options", [{}, {"replicas": 2, "min_rows": 0}, {"max_rows": 200}])
@on_ranks(4)
def test_frozen_copies_give_the_result_and_gradients_of_one_process(rank, options):
    tokens = (20, 7, 0, 33)
    ids = skewed_ids(Draw(rank.device, 0), sum(tokens), 3, 5, skew=1)
    with rank.communicator() as comm:
        layer = make_layer(rank, comm, **options).requires_grad_(False)
        check_layer(rank, layer, layer.experts, HELD[rank.index], ids, tokens, 5)


@pytest.mark.parametrize(("tokens", "rows"), [(30, [40, 40, 40]), (1, [2, 1, 1])])
@on_ranks(4)
def test_the_copies_take_equal_shares(rank, tokens, rows):
    x = Draw(rank.device, rank.index).reals(torch.float32, tokens, 1, HIDDEN)
    ids = torch.ones(tokens, 1, 2, dtype=torch.int32, device=rank.device)
    weights = torch.ones_like(ids, dtype=torch.float32)
    with rank.communicator() as comm, torch.no_grad():
        layer = make_layer(rank, comm)
        close(layer(x, ids, weights), OneProcess(rank.device, 5)(x, ids, weights))
    assert layer.experts.seen[0].sum() == [*rows, 0][rank.index]
    assert ("expert_1" in layer.state_dict().get("experts.up", {})) == (rank.index < 3)


@on_ranks(4)
def test_training_the_copies_is_refused(rank):
    x, ids = torch.zeros(1, HIDDEN, device=rank.device), torch.tensor([[1]], device=rank.device)
    with rank.communicator() as comm, raises("invalid_argument", rank.index, "move those copies"):
        make_layer(rank, comm)(x, ids, ids.float())


@on_ranks(4)
def test_bad_lists_of_ranks_are_refused(rank):
    with rank.communicator() as comm:
        for entry, text in (((), "no rank for expert 1"), ((0, 4), "the rank of expert 1 is 4")):
            with raises("invalid_argument", rank.index, text):
                make_layer(rank, comm, [0, entry, *PLACEMENT[2:]])
        odd = [0, (0, 1, 2, 3) if rank.index == 2 else (0, 1, 2), *PLACEMENT[2:]]
        text = "expert 1 is on several ranks for rank 2, but on others for rank 0"
        with raises("mismatch", 2, text):
            make_layer(rank, comm, odd)
