"""What the tests that act as vLLM, SGLang and Megatron-LM share."""

import contextlib

import torch

from tests.python.harness.draw import Draw
from tests.python.harness.encoding import encode, scale_bytes
from tests.python.harness.layer import Layer
from tests.python.harness.rank import closing
from tests.python.harness.reference import Routes, assert_same, local_experts


def watched(buffer):
    """For a buffer that a test makes and ends itself."""
    return closing(buffer, lambda: buffer.dispatch(None), lambda: None)


class SideStream:
    """A framework's own stream for communication. On the CPU there is nothing to order."""

    def __init__(self, rank):
        self._stream = torch.cuda.Stream() if rank.on_gpu else None

    def using(self, *tensors):
        """A context in which it is current. It waits for nothing: that is left to the library."""
        if self._stream is None:
            return contextlib.nullcontext()
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return torch.cuda.stream(self._stream)

    def fork(self):
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())

    def join(self, *tensors):
        """The current stream waits for it, and will use `tensors`."""
        if self._stream is not None:
            torch.cuda.current_stream().wait_stream(self._stream)
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream())


def late(rank, tensor):
    """A copy that a call which starts too early would read as zeros."""
    copy = torch.zeros_like(tensor)
    rank.stall(0.002)
    return copy.copy_(tensor)


def scribble(*likes):
    """Takes and spoils any block of these sizes that was freed too early."""
    return [torch.full_like(like, 3) for like in likes for _ in range(3)]


def distinct_ids(rank, tokens, topk, experts, seed=0):
    """Those of every rank, as a router gives them and `ElasticBuffer` asks."""
    scores = Draw(rank.device, seed).reals(torch.float32, sum(tokens), experts)
    return scores.topk(topk).indices.split(tokens)


def routed_layer(rank, tokens, hidden=256, topk=3, experts=8, seed=0):
    ids = distinct_ids(rank, tokens, topk, experts, seed)
    return Layer(rank, tokens, hidden, topk, experts, seed, ids=ids)


def first_expert(rank, layer):
    return local_experts(rank.index, rank.size, layer.experts)[0]


def run_expanded_experts(x, weights, ends, first):
    """The exact layer's experts on rows grouped by expert, with no count on the host."""
    rows = torch.arange(len(x), dtype=ends.dtype, device=x.device)
    experts = first + torch.bucketize(rows, ends, right=True)
    return x * ((1 + experts % 3) * weights).to(x.dtype)[:, None]


def check_expanded(layer, x, weights, alignment):
    """A dispatch that gives one row for each token and expert. Gaps are undefined unless zeroed."""
    routes, index = Routes(layer.all_ids, layer.experts, alignment), layer.index
    used = (routes.deliveries[index].tokens >= 0).nonzero()[:, 0]
    assert_same(x[used], routes.received(index, layer.all_x)[used], "expanded rows")
    expected = routes.received_weights(index, layer.all_weights)
    assert_same(weights[used], expected[used], "expanded weights")


def check_nvfp4(layer, data, scales, global_scale):
    """A low-latency dispatch's [experts, rows, hidden / 2] bytes, and its scales in tiles."""
    expected, words = encode(layer.received, "nvfp4", global_scale)
    assert_same(layer.arrival.rows_of(data).cpu(), expected, "received rows")
    experts, rows = (indices[:, None] for indices in layer.arrival.indices)
    groups = torch.arange(data.shape[2] // 8, device=data.device)
    places = rows % 32, rows % 128 // 32, rows // 128, groups % 4, groups // 4, experts
    assert_same(scales.view(torch.uint8)[places].cpu(), scale_bytes(words), "received scales")
