"""One batch through `ElasticBuffer`, with what the reference expects of every result."""

import itertools

import torch

from tests.python.harness.case import laid_out
from tests.python.harness.draw import Draw
from tests.python.harness.reference import Routes, assert_same, rounded_sum, take

MAX_TOKENS = 40


def open_buffer(rank, **options):
    return rank.elastic_buffer(num_max_tokens_per_rank=MAX_TOKENS, **options)


def aligned(count, multiple):
    return count + -count % multiple


class Batch:
    """The inputs of every rank. A token's ids are distinct, as DeepEP asks."""

    def __init__(self, rank, tokens=None, topk=3, local=2, alignment=4, per_node=None, seed=0):
        self.index, self.ranks, self.topk, self.local = rank.index, rank.size, topk, local
        self.tokens = tokens or [(33, 0, MAX_TOKENS, 7)[index % 4] for index in range(rank.size)]
        self.experts, self.alignment = local * rank.size, alignment
        self.per_node = per_node or rank.size
        self.draw = draw = Draw(rank.device, seed)
        total = sum(self.tokens)
        ids = draw.reals(torch.float32, total, self.experts).topk(topk).indices
        self.all_ids = ids.masked_fill_(draw.chance(0.1, total, topk), -1).split(self.tokens)
        self.ids = self.all_ids[rank.index].clone()
        self.routes = {
            expand: Routes(
                self.all_ids, self.experts, alignment if expand else None, None, self.per_node
            )
            for expand in (False, True)
        }
        self.counts = self.routes[False].deliveries[rank.index].counts.tolist()
        self.redraw()

    def redraw(self, fp8=False):
        """A new payload and new weights on the same routing."""
        draw, total, index = self.draw, sum(self.tokens), self.index
        dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
        self.all_x = draw.bits(dtype, total, 384).split(self.tokens)
        self.all_scales = draw.bits(torch.int32, total, 3).split(self.tokens) if fp8 else None
        self.all_weights = draw.reals(torch.float32, total, self.topk).split(self.tokens)
        self.weights = self.all_weights[index]
        self.x = self.all_x[index]
        if fp8:
            self.x = self.x, laid_out(self.all_scales[index], "column-major")

    def dispatch(self, buffer, **options):
        shape = {"num_experts": self.experts, "expert_alignment": self.alignment}
        return buffer.dispatch(self.x, self.ids, self.weights, **shape, **options)

    def held(self, expand, synced):
        """The rows of the output."""
        if synced:
            return self.routes[expand].rows(self.index)
        tokens, gaps = self.ranks * MAX_TOKENS, (self.alignment - 1) * self.local
        most = aligned(tokens * min(self.topk, self.local) + gaps, self.alignment)
        return most if expand else tokens

    def real_rows(self, expand):
        """The rows up to the last that holds a token."""
        if not expand:
            return self.held(False, synced=True)
        return int(self.routes[True].deliveries[self.index].slots.max()) + 1

    def check_rows(self, got, expand, synced=True, column_major=False):
        x, ids, weights = got[:3]
        routes, index = self.routes[expand], self.index
        rows, held = routes.rows(index), self.held(expand, synced)
        if self.all_scales is not None:
            x, scales = x
            assert len(scales) == held
            assert scales.stride() == ((1, aligned(held, 4)) if column_major else (3, 1))
            assert_same(scales[:rows], routes.received(index, self.all_scales), "scales")
        assert len(x) == len(weights) == held
        assert_same(x[:rows], routes.received(index, self.all_x), "rows")
        assert_same(weights[:rows], routes.received_weights(index, self.all_weights), "weights")
        if expand:
            assert ids is None
        else:
            assert_same(ids[:rows], routes.received_ids(index), "ids")

    def check_handle(self, handle, expand, synced=True):
        shape = handle.do_expand, handle.num_experts, handle.expert_alignment
        assert shape == (expand, self.experts, self.alignment)
        assert handle.num_max_tokens_per_rank == MAX_TOKENS
        assert_same(handle.topk_idx, self.all_ids[self.index], "the handle's ids")
        assert handle.num_recv_tokens == self.held(False, synced)
        assert handle.num_expanded_tokens == self.held(True, synced)

        padded = [aligned(count, self.alignment) for count in self.counts]
        ends = list(itertools.accumulate(padded))
        if expand:
            ends = [end - size + n for end, size, n in zip(ends, padded, self.counts, strict=True)]
        assert handle.num_recv_tokens_per_expert_list == (padded if synced else [])
        assert_list(handle.num_unaligned_recv_tokens_per_expert, self.counts)
        assert_list(handle.psum_num_recv_tokens_per_expert, ends)
        self._check_sources(handle, expand)

    def _check_sources(self, handle, expand):
        origins = [(rank, token) for rank, n in enumerate(self.tokens) for token in range(n)]
        numbers = self.routes[False].deliveries[self.index].tokens
        arrivals = [origins[number] for number in numbers.tolist()]
        local_ranks = range(self.per_node)
        sums = [
            sum(rank % self.per_node <= local_rank for rank, _ in arrivals)
            for local_rank in local_ranks
        ]
        assert_list(handle.psum_num_recv_tokens_per_scaleup_rank, sums)

        table = handle.recv_src_metadata
        assert table.shape == (handle.num_recv_tokens, self.topk + 2)
        table = table[: len(arrivals)]
        assert_list(table[:, 0].contiguous(), [r * MAX_TOKENS + token for r, token in arrivals])
        if expand:
            slots = self.routes[True].deliveries[self.index].slots[numbers]
            assert_same(table[:, 2:], slots.int(), "each slot's row")

    def check_combine(self, buffer, handle, expand, synced=True, biases=0, held=None, **options):
        """Weights in slots that are not a rank's own are NaN, and must not show.

        `held` is the number of rows to pass, if not as many as dispatch gave.
        """
        routes, index, draw = self.routes[expand], self.index, self.draw
        rows = [routes.rows(peer) for peer in range(self.ranks)]
        outputs = cancelling(draw, sum(rows)).split(rows)
        added = [
            cancelling(draw, sum(self.tokens)).split(self.tokens)[index] for _ in range(biases)
        ]
        weights = routes.received_weights(index, self.all_weights)
        if not expand:
            weights = weights.masked_fill(routes.received_ids(index) < 0, torch.nan)
        held = self.held(expand, synced) if held is None else held
        order = torch.arange(held, device=weights.device)
        order = order.masked_fill_(order >= rows[index], -1)
        x, weights = take(outputs[index], order, torch.nan), take(weights, order, torch.nan)

        bias = added[0] if biases == 1 else tuple(added) or None
        if callable(options.get("previous_event")):
            options["previous_event"] = options["previous_event"]()
        out, returned, event = buffer.combine(x, handle, weights, bias, **options)
        with event:
            pass
        sums = [self._sum(buffer, expand, outputs, added, token) for token in range(len(self.ids))]
        assert_same(out.cpu(), torch.stack(sums) if sums else out.new_empty(0, 256).cpu(), "sums")
        expected = self.weights.masked_fill(self.all_ids[index] < 0, 0)
        assert_same(returned, expected, "returned weights")

    def _sum(self, buffer, expand, outputs, biases, token):
        """DeepEP's stages. A part is a rank and a row; they are in the order of last slots."""
        number, parts = sum(self.tokens[: self.index]) + token, []
        for slot, expert in enumerate(self.all_ids[self.index][token].tolist()):
            if expert >= 0:
                delivery = self.routes[expand].deliveries[owner := expert // self.local]
                row = (
                    delivery.slots[number, slot]
                    if expand
                    else delivery.tokens.tolist().index(number)
                )
                parts.append((owner, outputs[owner][row].cpu()))
        if not expand:
            parts = merged(parts, 1, lambda same_rows: same_rows[0])
        elif buffer.allow_multiple_reduction:
            parts = merged(parts, 1, rounded_sum)
        if (
            self.per_node < self.ranks
            and buffer.allow_hybrid_mode
            and buffer.allow_multiple_reduction
        ):
            parts = merged(parts, self.per_node, rounded_sum)
        zeros = torch.zeros(256, dtype=torch.bfloat16)
        return rounded_sum(
            [zeros, *(bias[token].cpu() for bias in biases), *(row for _, row in parts)]
        )


def merged(parts, size, merge):
    """One part for each `size` ranks, where the last of theirs stood."""
    groups = {}
    for owner, row in parts:
        groups[owner // size] = [*groups.pop(owner // size, []), row]
    return [(group, merge(rows)) for group, rows in groups.items()]


def cancelling(draw, rows):
    """Half are so large that they swallow the others, and so the order of a sum shows."""
    values = draw.reals(torch.bfloat16, rows, 256)
    return torch.where(draw.chance(0.5, rows, 256), values.sign() * 2**26, values)


def assert_list(tensor, values):
    """Callers hand these to kernels that take a bare pointer."""
    assert (tensor.dtype, tensor.is_contiguous()) == (torch.int32, True)
    assert tensor.tolist() == values
