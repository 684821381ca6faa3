"""`HybridEPBuffer`: its two calls against a reference in plain PyTorch, and their errors."""

import copy
import inspect

import pytest
import torch

import deep_ep
import hybrid_ep_cpp
from deep_ep.hybrid_ep_buffer import indices_to_map
from tests.python.harness.draw import Draw
from tests.python.harness.failures import raises
from tests.python.harness.graphs import replayable
from tests.python.harness.network import split_into_nodes
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import closing
from tests.python.harness.reference import assert_same

HIDDEN = 256


def hybrid_buffer(rank, **options):
    """Its sizes are too small for every test."""
    buffer = deep_ep.HybridEPBuffer(rank.group, 16, 1, 1, **options)
    return closing(buffer, lambda: buffer.dispatch_with_permute(hidden=None), buffer._engine.close)


class Batch:
    """Every rank's tokens, as [rank, token, ...]. Token t has t % (`most` + 1) experts."""

    def __init__(self, rank, tokens=40, local=12, most=32, seed=0):
        self.rank, self.local, self.experts = rank, local, local * rank.size
        self.draw = draw = Draw(rank.device, seed)
        shape = rank.size, tokens, self.experts
        wanted = torch.arange(tokens, device=rank.device) % (most + 1)
        self.maps = draw.reals(torch.float32, *shape).argsort(2) < wanted[:, None]
        self.all_x = draw.reals(torch.bfloat16, rank.size, tokens, HIDDEN)
        self.all_probs = draw.reals(torch.float32, *shape).masked_fill(~self.maps, torch.nan)
        self.x, self.map, self.probs = (
            everyones[rank.index] for everyones in (self.all_x, self.maps, self.all_probs)
        )

    def arguments(self, **more):
        return {"hidden": self.x, "routing_map": self.map, "probs": self.probs} | more

    def places(self, owner, pad=None, limit=None):
        """The source, token and expert of the owner's rows (-1 in padding), and its counts."""
        places, counts = [], []
        for expert in range(owner * self.local, (owner + 1) * self.local):
            group = [(*pair, expert) for pair in self.maps[..., expert].nonzero().tolist()]
            group += [(-1, -1, -1)] * (-len(group) % (pad or 1))
            group = group if limit is None else group[: limit - len(places)]
            places += group
            counts.append(len(group))
        return torch.tensor(places, dtype=torch.int64, device=self.rank.device).view(-1, 3), counts

    def check_dispatch(self, got, pad=None, limit=None, all_x=None, weighted=True):
        rows, row_probs, _, counts, _ = got
        places, expected_counts = self.places(self.rank.index, pad, limit)
        source, token, expert = places.T
        assert (counts.dtype, counts.tolist()) == (torch.int64, expected_counts)
        expected = (self.all_x if all_x is None else all_x)[source, token]
        assert_same(rows[: len(places)], expected.masked_fill(source[:, None] < 0, 0), "rows")
        if weighted:
            expected = self.all_probs[source, token, expert].masked_fill(source < 0, 0)
            assert_same(row_probs[: len(places)], expected, "row_probs")
        else:
            assert row_probs is None

    def expert_outputs(self, rows, pad=None, limit=None):
        """Values and probs that tell rows apart, and whose sums are exact. Unused rows are NaN."""
        source, token, expert = self.places(self.rank.index, pad, limit)[0].T
        probs = torch.full((rows,), torch.nan, device=self.rank.device)
        probs[: len(source)] = self.all_probs[source, token, expert].where(source >= 0, torch.nan)
        values = torch.full_like(probs, torch.nan)
        values[: len(source)] = ((source + token + expert) % 7).where(source >= 0, torch.nan)
        return values[:, None].expand(-1, HIDDEN).bfloat16(), probs

    def check_combine(self, combined, pad=None, limit=None):
        kept = torch.zeros_like(self.map)
        for owner in range(self.rank.size):
            places = self.places(owner, pad, limit)[0]
            _, token, expert = places[places[:, 0] == self.rank.index].T
            kept[token, expert] = True
        token, expert = (torch.arange(size, device=kept.device) for size in kept.shape)
        sums = ((self.rank.index + token[:, None] + expert) % 7 * kept).sum(1)
        assert_same(combined[0], sums[:, None].expand(-1, HIDDEN).bfloat16(), "out")
        assert_same(combined[1], self.probs.masked_fill(~kept, 0), "out_probs")
        assert combined[1].is_contiguous()

    def round_trip(self, buffer, got, pad=None, limit=None):
        self.check_dispatch(got, pad, limit)
        hidden, probs = self.expert_outputs(len(got[0]), pad, limit)
        combined = buffer.combine_with_unpermute(hidden=hidden, probs=probs, handle=got[4])
        self.check_combine(combined, pad, limit)


def flag_of(handle):
    assert (len(handle), handle[-1].dtype, handle[-1].shape) == (11, torch.int32, (1,))
    return handle[-1].item()


@pytest.mark.parametrize("pad", [None, 0, 16])
@on_ranks(4)
def test_a_map_with_0_to_32_experts_for_a_token(rank, pad):
    batch = Batch(rank)
    assert set(batch.map.sum(1).tolist()) == set(range(33))
    with hybrid_buffer(rank, num_sms_dispatch_api=8, num_sms_combine_api=4) as buffer:
        got = buffer.dispatch_with_permute(
            **batch.arguments(pad_multiple=pad, num_of_experts_per_rank=12)
        )
        rows, _, scales, counts, handle = got
        assert (len(rows), scales, flag_of(handle)) == (counts.sum(), None, 0)
        assert counts.is_cpu and (counts.is_pinned() or not rank.on_gpu)
        batch.round_trip(buffer, got, pad)
        assert buffer.combine_with_unpermute(hidden=rows, handle=handle)[1] is None

        assert (buffer.group, buffer.rank, buffer.group_size) == (rank.group, rank.index, 4)
        config = buffer.configurer.buffer_config
        sizes = config.hidden_dim, config.max_num_of_tokens_per_rank, config.num_of_experts_per_rank
        assert sizes == (HIDDEN, 40, 12)


@on_ranks(2)
def test_few_experts_and_no_rows_and_no_tokens(rank):
    with hybrid_buffer(rank) as buffer:
        for shape in ({"local": 1}, {"local": 16}, {"most": 0}, {"tokens": 0, "local": 20}):
            batch = Batch(rank, **shape)
            got = buffer.dispatch_with_permute(**batch.arguments(pad_multiple=4))
            batch.round_trip(buffer, got, 4)


@on_ranks(4)
def test_across_nodes(rank):
    batch = Batch(rank)
    with split_into_nodes(2, network="wire"), hybrid_buffer(rank) as buffer:
        batch.round_trip(buffer, buffer.dispatch_with_permute(**batch.arguments()))
        options = {"num_permuted_tokens": 256, "pad_multiple": 8, "non_blocking": True}
        batch.round_trip(buffer, buffer.dispatch_with_permute(**batch.arguments(**options)), 8, 256)


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@on_ranks(2)
def test_ids_with_either_kind_of_weights(rank, dtype):
    batch = Batch(rank, most=5)
    chosen, columns = batch.map.int().topk(6)
    ids, weights = columns.masked_fill(chosen == 0, -1).to(dtype), batch.probs.gather(1, columns)
    by_ids = {"hidden": batch.x, "num_of_experts": batch.experts}
    repeating = torch.cat([ids, ids[:, :2]], 1)
    with hybrid_buffer(rank) as buffer:
        for options in (
            {"topk_idx": ids, "topk_weights": weights},
            {"topk_idx": ids, "topk_weights": weights + 1, "probs": batch.probs},
            {"topk_idx": repeating, "probs": batch.probs},
            {"topk_idx": ids, "topk_weights": weights, "routing_map": batch.map},
            {"topk_idx": ids * 0, "probs": batch.probs, "routing_map": batch.map},
        ):
            callers = options["topk_idx"].clone()
            got = buffer.dispatch_with_permute(**by_ids | options | {"topk_idx": callers})
            callers.fill_(1)  # The handle has its own.
            batch.round_trip(buffer, got)
            for given in ({"probs": batch.probs}, {"topk_idx": ids, "topk_weights": weights}):
                again = buffer.dispatch_with_permute(hidden=batch.x, handle=got[4], **given)
                batch.check_dispatch(again)
        batch.check_dispatch(buffer.dispatch_with_permute(**by_ids, topk_idx=ids), weighted=False)


@on_ranks(2)
def test_fp8_rows_and_their_scales(rank):
    batch = Batch(rank, most=4)
    data = batch.draw.bits(torch.uint8, 2 * 40, HIDDEN).view(2, 40, HIDDEN)
    scales = batch.draw.reals(torch.float32, 2, 40, HIDDEN // 128)
    with hybrid_buffer(rank, use_fp8=True) as buffer:
        for dtype in (torch.uint8, torch.float8_e4m3fn):
            fp8 = {"hidden": data[rank.index].view(dtype), "scaling_factor": scales[rank.index]}
            rows, *rest = buffer.dispatch_with_permute(**batch.arguments(**fp8, pad_multiple=16))
            assert rows.dtype == dtype and rest[1].is_contiguous()
            batch.check_dispatch((rows.view(torch.uint8), *rest), 16, all_x=data)
            batch.check_dispatch((rest[1], *rest), 16, all_x=scales)


@on_ranks(2)
def test_handles_serve_again_in_any_order_and_with_another_buffer(rank):
    batches = [Batch(rank, tokens, most=6, seed=tokens) for tokens in (9, 40)]
    with hybrid_buffer(rank) as buffer:
        firsts = [buffer.dispatch_with_permute(**one.arguments(pad_multiple=8)) for one in batches]
    with hybrid_buffer(rank) as buffer:
        for batch, (rows, _, _, counts, handle) in zip(batches[::-1], firsts[::-1], strict=True):
            for size in (len(rows), counts.sum()):
                got = buffer.dispatch_with_permute(
                    hidden=-batch.x, handle=handle, num_permuted_tokens=size, pad_multiple=8
                )
                batch.check_dispatch(got, 8, all_x=-batch.all_x, weighted=False)
            again = {"hidden": batch.x, "probs": batch.probs, "handle": copy.deepcopy(handle)}
            batch.round_trip(buffer, buffer.dispatch_with_permute(**again), 8)


@pytest.mark.parametrize("pad", [None, 8])
@on_ranks(3)
def test_non_blocking_drops_the_rows_past_the_end_and_flags_that_rank(rank, pad):
    batch = Batch(rank, local=3, most=4)
    batch.maps[:, :, 3:6] = True
    batch.all_probs.nan_to_num_(0.5)
    needed = [len(batch.places(owner, pad)[0]) for owner in range(3)]
    assert max(needed[0], needed[2]) < 200 < needed[1]
    with hybrid_buffer(rank) as buffer:
        for limit in (needed[1] + 24, needed[1], 200, 16, 0):
            options = {"num_permuted_tokens": limit, "pad_multiple": pad}
            got = buffer.dispatch_with_permute(**batch.arguments(**options, non_blocking=True))
            rows, _, _, counts, handle = got
            assert (len(rows), counts.device, handle[-1].device) == (limit, *[rank.device] * 2)
            assert flag_of(handle) == (needed[rank.index] > limit)
            batch.round_trip(buffer, got, pad, limit)
            again = {"hidden": -batch.x, "probs": batch.probs, "handle": handle}
            got = buffer.dispatch_with_permute(**again, **options)
            batch.check_dispatch(got, pad, limit, all_x=-batch.all_x)


@on_ranks(2)
def test_a_graph_follows_new_routing(rank):
    first, *others = (Batch(rank, local=20, most=most, seed=most) for most in (3, 32, 2))
    static = {name: tensor.clone() for name, tensor in first.arguments().items()}
    hidden, probs = (tensor.clone() for tensor in first.expert_outputs(256, 8, 256))
    options = {"num_permuted_tokens": 256, "pad_multiple": 8}

    def step():
        got = buffer.dispatch_with_permute(**static, **options, non_blocking=True)
        again = buffer.dispatch_with_permute(hidden=static["hidden"], handle=got[4], **options)
        return got, again, buffer.combine_with_unpermute(hidden=hidden, probs=probs, handle=got[4])

    with hybrid_buffer(rank) as buffer:
        replay = replayable(rank, step)
        for batch, overflows in zip(others, (1, 0), strict=True):
            news = *batch.arguments().values(), *batch.expert_outputs(256, 8, 256)
            for target, new in zip((*static.values(), hidden, probs), news, strict=True):
                target.copy_(new)
            got, again, combined = replay()
            assert flag_of(got[4]) == overflows
            batch.check_dispatch(got, 8, 256)
            batch.check_dispatch(again, 8, 256, weighted=False)
            batch.check_combine(combined, 8, 256)


@pytest.mark.gpu
@on_ranks(2)
def test_a_capture_that_is_not_replayed_leaves_its_handle_usable(rank):
    batch = Batch(rank, most=4)
    arguments = batch.arguments(num_permuted_tokens=256, non_blocking=True)
    hidden, probs = batch.expert_outputs(256, None, 256)
    with hybrid_buffer(rank) as buffer:
        batch.round_trip(buffer, buffer.dispatch_with_permute(**arguments), None, 256)
        got = buffer.dispatch_with_permute(**arguments)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            buffer.combine_with_unpermute(hidden=hidden, probs=probs, handle=got[4])
        batch.round_trip(buffer, got, None, 256)


@on_ranks(2)
def test_a_blocking_call_with_a_size_has_that_many_rows_and_drops_none(rank):
    batch = Batch(rank, most=4)
    with hybrid_buffer(rank) as buffer:
        got = buffer.dispatch_with_permute(
            **batch.arguments(num_permuted_tokens=301, pad_multiple=4)
        )
        assert len(got[0]) == 301 and got[3].is_cpu
        batch.round_trip(buffer, got, 4)
        with raises("capacity", 1):
            buffer.dispatch_with_permute(
                **batch.arguments(num_permuted_tokens=[301, 8][rank.index])
            )


@pytest.mark.parametrize("options", [{}, {"num_permuted_tokens": 4096, "non_blocking": True}])
@on_ranks(2)
def test_more_than_32_experts_are_an_error_on_every_rank(rank, options):
    batch = Batch(rank, local=20)
    batch.maps[1, 7] = torch.arange(40, device=rank.device) < 33
    text = "token 7 of rank 1 has 33 experts in routing_map; route a token to at most 32"
    with hybrid_buffer(rank) as buffer, raises("bad_expert_id", 1, text):
        rows, *_, handle = buffer.dispatch_with_permute(**batch.arguments(**options))
        assert rank.on_gpu and options  # Only there does the call return first.
        rank.synchronize()
        buffer.combine_with_unpermute(hidden=rows, handle=handle)


@pytest.mark.parametrize("bad", [-2, 24])
@on_ranks(2)
def test_an_id_out_of_range_is_an_error_on_every_rank(rank, bad):
    batch = Batch(rank)
    ids = torch.zeros(40, 2, dtype=torch.int16, device=rank.device)
    ids[3, 1] = bad if rank.index == 0 else 1
    with hybrid_buffer(rank) as buffer, raises("bad_expert_id", 0, f"has expert id {bad} in slot"):
        buffer.dispatch_with_permute(
            hidden=batch.x, topk_idx=ids, num_of_experts=24, probs=batch.probs
        )


def bad_calls(batch, rows, handle):
    """Changes to a good dispatch and to a good combine, by what their errors must say."""
    ids, data = batch.map[:, :2].long(), batch.x.to(torch.float8_e4m3fn)
    by_ids = {"routing_map": None, "probs": None, "topk_idx": ids, "num_of_experts": 24}
    dispatches = {
        "hidden has shape [256]": {"hidden": batch.x[0]},
        "routing_map has shape [39, 24]": {"routing_map": batch.map[1:]},
        "it must be [40, 26]": {"num_of_experts": 26},
        "routing_map has dtype": {"routing_map": batch.map.int()},
        "the width of routing_map": {"routing_map": batch.map[:, :0]},
        "probs has shape [40, 2]": {"probs": batch.probs[:, :2]},
        "probs has dtype": {"probs": batch.probs.bfloat16()},
        "there is no routing": by_ids | {"num_of_experts": None},
        "pass num_of_experts too": by_ids | {"num_of_experts": None},
        "topk_idx has shape [39, 2]": by_ids | {"topk_idx": ids[1:]},
        "topk_weights has shape [40, 24]": by_ids | {"topk_weights": batch.probs},
        "topk_weights but no topk_idx": {"probs": None, "topk_weights": batch.probs},
        "num_of_experts_per_rank is 5": {"num_of_experts_per_rank": 5},
        "num_of_experts_per_rank is '12'": {"num_of_experts_per_rank": "12"},
        "pass one-byte data": {"use_fp8": True},
        "has no scaling_factor": {"hidden": data},
        "scaling_factor has shape [40, 24]": {"hidden": data, "scaling_factor": batch.probs},
        "hidden has 64 channels": {"hidden": data[:, :64], "scaling_factor": batch.probs},
        "pad_multiple is -1": {"pad_multiple": -1},
        "pass num_permuted_tokens": {"non_blocking": True},
        "a multiple of pad_multiple": {
            "non_blocking": True,
            "num_permuted_tokens": 12,
            "pad_multiple": 8,
        },
        "the handle is a str": {"handle": "mine"},
        "hidden has shape [39, 256]": {"handle": handle, "hidden": batch.x[1:]},
        "num_permuted_tokens is 1 but": {"handle": handle, "num_permuted_tokens": 1},
    }
    combines = {
        "the handle is a NoneType": {"handle": None},
        "a tuple that dispatch_with_permute did not make": {"handle": (rows, handle)},
        "hidden has shape [1, 256]": {"hidden": rows[:1]},
        "probs has shape [40, 24]": {"probs": batch.probs},
        "pad_multiple is 8 but": {"pad_multiple": 8},
    }
    return dispatches, combines


@on_ranks(2)
def test_bad_arguments_are_named_and_harmless_if_every_rank_has_them(rank):
    batch = Batch(rank, most=4)
    with hybrid_buffer(rank) as buffer:
        rows, *_, handle = buffer.dispatch_with_permute(**batch.arguments())
        dispatches, combines = bad_calls(batch, rows, handle)
        for text, change in dispatches.items():
            with raises("invalid_argument", rank.index, text):
                buffer.dispatch_with_permute(**batch.arguments(**change))
        for text, change in combines.items():
            with raises("invalid_argument", rank.index, text):
                buffer.combine_with_unpermute(**{"hidden": rows, "handle": handle} | change)
        batch.round_trip(buffer, buffer.dispatch_with_permute(**batch.arguments()))


@pytest.mark.parametrize("call", ["dispatch", "combine"])
@on_ranks(2)
def test_peers_hear_of_a_bad_argument(rank, call):
    batch = Batch(rank, most=4)
    with hybrid_buffer(rank) as buffer:
        rows, probs, *_, handle = buffer.dispatch_with_permute(**batch.arguments())
        with raises("invalid_argument", 1, "probs has shape"):
            if call == "dispatch":
                buffer.dispatch_with_permute(**batch.arguments(probs=batch.probs[rank.index :]))
            else:
                buffer.combine_with_unpermute(hidden=rows, probs=probs[rank.index :], handle=handle)
                buffer._engine.synchronize()


@on_ranks(2)
def test_deprecated_keywords_warn_and_work(rank):
    batch = Batch(rank, most=4)
    with hybrid_buffer(rank) as buffer:
        with pytest.warns(DeprecationWarning, match="use_host_meta"):
            options = {"use_host_meta": False, "num_permuted_tokens": 8}
            assert flag_of(buffer.dispatch_with_permute(**batch.arguments(**options))[4]) == 1
        with pytest.warns(DeprecationWarning, match="num_dispatched_tokens"):
            got = buffer.dispatch_with_permute(**batch.arguments(num_dispatched_tokens=1))
        batch.check_dispatch(got)


def test_indices_to_map_skips_ids_that_name_no_expert():
    ids = torch.tensor([[2, 0], [-1, 1], [3, -7], [1, 1]], dtype=torch.int16)
    weights = torch.tensor([[1, 2], [torch.nan, 3], [4, 5], [6, 7]])
    routing_map, probs = indices_to_map(ids, weights, 4, 3)
    assert_same(probs, torch.tensor([[2.0, 0, 1], [0, 3, 0], [0, 0, 0], [0, 13, 0]]), "probs")
    assert_same(routing_map, probs != 0, "the map")
    assert indices_to_map(ids, None, 4, 3)[1] is None
    with raises("invalid_argument", -1, "topk_idx has shape [4, 2]; it must be [5, any]"):
        indices_to_map(ids, weights, 5, 3)
    with raises("invalid_argument", -1, "topk_weights has shape [4, 1]"):
        indices_to_map(ids, weights[:, :1], 4, 3)
    for text, arguments in (
        ("topk_idx has dtype torch.float32", (weights, ids, 4, 3)),
        ("topk_idx is a list", (ids.tolist(), None, 4, 3)),
        ("topk_weights is a float", (ids, 1.0, 4, 3)),
        ("num_of_experts is None", (ids, None, 4, None)),
        ("num_of_experts is -1", (ids, None, 4, -1)),
    ):
        with raises("invalid_argument", -1, text):
            indices_to_map(*arguments)


@on_ranks(2)
def test_the_constructor_names_a_size_that_is_no_number(rank):
    with raises("invalid_argument", rank.index, "max_num_of_tokens_per_rank is None"):
        deep_ep.HybridEPBuffer(rank.group, HIDDEN, None, 2)


def test_what_megatron_probes_for_is_there():
    buffer = deep_ep.HybridEPBuffer
    assert buffer is deep_ep.hybrid_ep_buffer.HybridEPBuffer
    assert "enable_custom_allgather" in inspect.signature(buffer.__init__).parameters
    assert "fuse_permute_dispatch" in inspect.signature(buffer.dispatch_with_permute).parameters
    assert hasattr(hybrid_ep_cpp.HybridEpConfigInstance(), "topk")
