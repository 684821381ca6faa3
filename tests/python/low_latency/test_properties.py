"""Random sequences of modes, shapes and hooks. Repeat a failure with `--seeds N:N+1`."""

import random
import time

import torch

from tests.python.harness.apis import connect_low_latency
from tests.python.harness.case import Case, Payload, check_case
from tests.python.harness.formats import FP8_KINDS
from tests.python.harness.low_latency_case import Exchange, LowLatencyCase
from tests.python.harness.rank import MIB

CASES_PER_SEED = 6  # They share a communicator, and up to three are under way at once.
MAX_UNDER_WAY = 3
SUM_TYPES = (torch.bfloat16, torch.bfloat16, torch.float16, torch.float32)
HIDDEN_SIZES = (8, 24, 128, 384, 520, 1024, 1536, 2880, 4096, 7168, 7176, 16512)
MAX_ELEMENTS = 1 << 20  # Of all ranks' rows together, which each rank's reference holds.


def test_random_sequences_match_the_reference(pool, seed):
    ranks = 1 + seed % 8
    chance = random.Random(seed)
    cases = [random_case(chance, ranks, 100 * seed + n) for n in range(CASES_PER_SEED)]
    staging = max(case.staging_bytes for case in cases) + chance.choice((0, 0, 1, 3 * MIB + 40))
    heap = chance.choice((0, 0, 10 * MIB))
    steps = random_steps(chance, cases)
    print(f"seed {seed}: staging {staging}, heap {heap}, steps {steps}")
    pool.run(ranks, check_sequence, staging, heap, cases, steps, seed)


def check_sequence(rank, staging, heap, cases, steps, seed):
    """Ranks agree on the order of the calls. Each decides alone how it makes and receives them."""
    exchanges = [Exchange(rank, case) for case in cases]
    chance = random.Random(f"{seed} {rank.index}")
    flying = []  # The number, the case and the hook of each call that has yet to be received.

    def receive(calls):
        for call in chance.sample(calls, len(calls)):
            time.sleep(chance.choice((0, 0, 0, 0.001)))
            call[2]()
            flying.remove(call)

    with connect_low_latency(rank, "shuttle_ep", staging=staging, heap_bytes=heap) as end:
        number = 0
        for step in steps:
            if isinstance(step, Case):
                check_case(rank, end.comm, step)
                continue
            due = [call for call in flying if call[0] <= number - 2 or call[1] == step]
            receive([call for call in flying if call in due or chance.random() < 0.2])
            time.sleep(chance.choice((0, 0, 0, 0.002)))
            options = chance.choice(({"hook": True}, {"hook": True}, {}, {"wait": False}))
            hook = exchanges[step].call(end, **options, sms=chance.choice((None, None, 1, 2, 3)))
            if "hook" in options:
                flying.append((number, step, hook))
            number += 1
        receive(flying)
    for exchange in exchanges:
        exchange.check()


def random_steps(chance, cases):
    """Each is the index of the case that makes its next call, or a normal-mode case to run."""
    left = {index: 1 + len(case.combines) for index, case in enumerate(cases)}
    steps = []
    while left:
        index = chance.choice(list(left)[:MAX_UNDER_WAY])
        steps.append(index)
        left[index] -= 1
        if not left[index]:
            del left[index]
        if chance.random() < 0.08:
            case = cases[index]
            steps.append(Case(case.tokens, topk=case.topk, experts=case.experts, seed=len(steps)))
    return steps


def random_case(chance, ranks, seed):
    topk = chance.choice((1, 2, 3, 6, 8, 17, 32))
    experts = chance.choice((1, ranks, 2 * ranks + 1, 7, 64, 257, 4096))
    # For each token of capacity: the rows in use, or an eighth of all that are allocated.
    rows = max(ranks * min(topk, experts), experts // 8)
    sizes = [hidden for hidden in HIDDEN_SIZES if rows * hidden <= MAX_ELEMENTS]
    payload, output = (Payload(chance.choice(SUM_TYPES), chance.choice(sizes)) for _ in range(2))
    fp8 = chance.choice((None, None, None, *FP8_KINDS))
    if fp8 is not None:
        payload = Payload(hidden=chance.choice([size for size in sizes if size % 128 == 0]))
    fits = MAX_ELEMENTS // (rows * max(payload.hidden, output.hidden))
    most = min(fits, chance.choice((1, 5, 32, 33, 128, 300, 1100)))
    first = chance.randrange(experts)
    kinds = ("same", "omitted", "dropped", "shuffled")
    return LowLatencyCase(
        tokens=tuple(
            chance.choice((0, 1, most, most, chance.randint(1, most))) for _ in range(ranks)
        ),
        max_tokens=most,
        payload=payload,
        fp8=fp8,
        topk=topk,
        experts=experts,
        id_dtype=chance.choice((torch.int32, torch.int64)),
        among=chance.choice((None, None, range(first, min(first + 3, experts)))),
        unused=chance.choice((0, 0.1, 0.1, 0.7)),
        output=output,
        logfmt=output.dtype == torch.bfloat16 and chance.random() < 0.4,
        combines=tuple(chance.choices(kinds, k=chance.choice((0, 1, 1, 1, 2)))),
        seed=seed,
    )
