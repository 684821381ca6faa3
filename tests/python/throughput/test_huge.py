"""More than 2**31 elements, and 4 GiB, on one rank."""

import pytest
import torch

from tests.python.harness.draw import Draw
from tests.python.harness.pool import on_ranks
from tests.python.harness.reference import assert_same

TOKENS, HIDDEN, CHUNK = 262_400, 4096, 4100


@pytest.mark.huge
@pytest.mark.parametrize("heap", [0, 5 << 30], ids=["window", "heap"])
@on_ranks(2, seconds=280)
def test_offsets_beyond_32_bits_are_exact_to_the_last_row(rank, heap):
    table = Draw(rank.device, 0).integers(-2, 2, 251, HIDDEN).bfloat16()

    def rows(first):
        """No two are alike: each starts with its number among all tokens, in base 128."""
        numbers = torch.arange(first, first + CHUNK, device=rank.device)
        chunk = table[numbers % len(table)]
        chunk[:, :3] = torch.stack([numbers % 128, numbers // 128 % 128, numbers // 128**2], 1)
        return chunk

    def check(tensor, first, what):
        for start in range(0, len(tensor), CHUNK):
            assert_same(tensor[start : start + CHUNK], rows(first + start), f"{what} at {start}")

    x = table.new_empty(TOKENS, HIDDEN)
    for start in range(0, TOKENS, CHUNK):
        x[start : start + CHUNK] = rows(rank.index * TOKENS + start)
    ids = torch.zeros(TOKENS, 1, dtype=torch.int64, device=rank.device)
    # Rank 1 has nothing to check, and waits while rank 0 does.
    with rank.communicator(heap if rank.index == 0 else 0, timeout=20 if rank.on_gpu else 200) as c:
        got = c.dispatch(x, ids, num_experts=4)
        del x
        assert got.x.shape == (2 * TOKENS if rank.index == 0 else 0, HIDDEN)
        assert rank.index == 1 or c.in_heap(got.x) == (heap > 0)
        check(got.x, 0, "received rows")
        combined = c.combine(got.x, got.handle).x
        assert combined.shape == (TOKENS, HIDDEN)
        check(combined, rank.index * TOKENS, "combined rows")
