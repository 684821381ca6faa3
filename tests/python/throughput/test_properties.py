"""Random uses of `shuttle_ep`, against the reference. Repeat a failure with `--seeds N:N+1`."""

import random

import torch

from tests.python.harness.case import Case, Payload, check_case
from tests.python.harness.rank import MIB

CASES_PER_SEED = 4  # They share a communicator, so each also meets what the last left behind.
SUM_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# Rows over 14 KiB travel in pieces.
ROW_BYTES = (16, 16, 48, 256, 1040, 4096, 5760, 14336, 14352, 30000)
MAX_BYTES = 12 * MIB  # Of all ranks' outputs together, which each rank's reference holds.


def test_random_cases_match_the_reference(pool, seed):
    ranks = 1 + seed % 8
    chance = random.Random(seed)
    heaps = [chance.choice((0, 4096, 10 * MIB, 64 * MIB, 64 * MIB)) for _ in range(ranks)]
    print(f"seed {seed}: heaps {heaps}")
    cases = [random_case(chance, ranks, seed) for _ in range(CASES_PER_SEED)]
    pool.run(ranks, check_cases, heaps, cases)


def check_cases(rank, heaps, cases):
    with rank.communicator(heaps[rank.index]) as comm:
        for case in cases:
            check_case(rank, comm, case)


def random_case(chance, ranks, seed):
    def per_rank(*choices):
        return tuple(chance.choice(choices) for _ in range(ranks))

    topk = chance.choice((1, 2, 3, 6, 8, 17, 32))
    experts = chance.choice((1, ranks, 2 * ranks + 1, 7, 64, 257, 4095, 4096))
    alignment = chance.choice((None, None, None, 1, 4, 128 if experts <= 7 else 3))
    payload, again = random_payload(chance), random_payload(chance)
    dtype = chance.choice(SUM_TYPES)
    output = Payload(dtype, chance.choice(ROW_BYTES) // dtype.itemsize)
    widest = max(part.hidden * part.dtype.itemsize for part in (payload, again, output))
    copies = min(topk, ranks) if alignment is None else topk
    most = min(max(MAX_BYTES // (ranks * copies * widest), 2), 1500)
    first = chance.randrange(experts)
    return Case(
        tokens=per_rank(0, 1, most, most, chance.randint(1, most), chance.randint(1, most)),
        payload=payload,
        topk=topk,
        experts=experts,
        id_dtype=chance.choice((torch.int32, torch.int64)),
        among=chance.choice((None, None, range(first, min(first + 3, experts)))),
        unused=chance.choice((0, 0.1, 0.1, 0.7)),
        alignment=alignment,
        spare_rows=per_rank(*chance.choice(((None,), (0, 1, 37), (None, 0, 5)))),
        weights=chance.random() < 0.7,
        output=output,
        output_in_heap=per_rank(False, True),
        output_weights=chance.random() < 0.6,
        biases=per_rank(*chance.choice(((0,), (0, 1, 2)))),
        again=chance.choice((None, again)),
        sms=per_rank(None, 1, 2, 3, 5),
        wait=per_rank(True, False),
        delays=per_rank(0, 0, 0, 0.002),
        seed=seed,
        factors=chance.random() < 0.5,
        partial_sums=chance.random() < 0.6,
    )


def random_payload(chance):
    row_bytes = chance.choice(ROW_BYTES)
    if chance.random() < 0.5:
        dtype = chance.choice(SUM_TYPES)
        return Payload(dtype, row_bytes // dtype.itemsize)
    dtype, scale_dtype, bytes_per_scale = chance.choice(
        (
            (torch.float8_e4m3fn, torch.float32, 128),
            (torch.float8_e4m3fn, torch.int32, 512),
            (torch.float8_e5m2, torch.float16, 64),
            (torch.float4_e2m1fn_x2, torch.float8_e4m3fn, 8),
            (torch.uint8, torch.uint8, 16),
        )
    )
    layout = chance.choice(("row-major", "column-major", "odd"))
    return Payload(dtype, row_bytes, scale_dtype, -(-row_bytes // bytes_per_scale), layout)
