"""What a GEMM is to a gated combine: it writes the rows slowly, and counts what it has written."""

import contextlib
import random
import threading
import time

import torch

import shuttle_ep

TILES = 2  # Each piece of rows is written in this many steps, each of which adds 1 to its counter.
_HEAD_START = 0.01  # For the combine, so that it finds the gate closed.
_PAUSE = 0.0004


class Producer:
    """Copies a `Returned`'s output into `x`, which until then is NaN, in a shuffled order.

    With `block_rows`, it never counts a block that has no rows. `start` is what counters begin at.
    """

    def __init__(self, batch, block_rows=None, dtype=torch.int32, start=0):
        self._rank, self.block_rows = batch.rank, block_rows
        self.source, self.x = batch.output.clone(), torch.empty_like(batch.output)
        experts, rows = batch.arrival.shape
        step = block_rows or rows
        blocks = -(-rows // step)
        # Each counter that is awaited, with its expert and rows.
        self.pieces = {
            expert * blocks + block: (expert, slice(block * step, (block + 1) * step))
            for expert, count in enumerate(batch.arrival.counts.tolist())
            for block in range(-(-count // step) if block_rows else 1)
        }
        self._counts = torch.empty(experts * blocks, dtype=torch.int32, device=self._rank.device)
        self.counters, self.target = self._counts.view(dtype), start + TILES
        self._start = start - (start >> 31 << 32)  # PyTorch cannot add to uint32.
        self._steps = [(counter, tile) for counter in self.pieces for tile in range(TILES)]
        random.Random(self._rank.index).shuffle(self._steps)
        self._stream = torch.cuda.Stream() if self._rank.on_gpu else None

    def gate(self, **options):
        return shuttle_ep.Gate(self.counters, self.target, self.block_rows, **options)

    @contextlib.contextmanager
    def running(self):
        """It runs beside the block. On a GPU all its work is queued first, so none of its kernels
        has to be loaded while the gate's kernel waits for it.
        """
        self.x.fill_(torch.nan)
        self._counts.fill_(self._start)
        if self._stream is None:
            thread = threading.Thread(target=self._produce, args=(time.sleep,))
            thread.start()
            join = thread.join
        else:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                self._produce(self._rank.stall)
            join = self._join_stream
        try:
            yield
        finally:
            join()

    def _join_stream(self):
        torch.cuda.current_stream().wait_stream(self._stream)

    def _produce(self, pause):
        pause(_HEAD_START)
        width = self.x.shape[2] // TILES
        for counter, tile in self._steps:
            place = *self.pieces[counter], slice(tile * width, (tile + 1) * width)
            self.x[place].copy_(self.source[place])
            self._counts[counter].add_(1)
            pause(_PAUSE)


def gated_combine(end, batch, handle, producer, gate=None, **options):
    """The sums. A hook is called while the producer may still run."""
    with producer.running():
        gate = producer.gate() if gate is None else gate
        combined = batch.combine(end, handle, producer.x, gate=gate, **options)
        combined.receive()
    return combined.x


def expect_gated(end, batch, block_rows=None, **options):
    """Twice, since on a GPU the first may wait for the whole producer while it loads a kernel."""
    producer, handle = Producer(batch, block_rows), batch.dispatch(end).handle
    for _ in range(2):
        batch.redraw()  # Or rows that the last call left in the staging would pass.
        producer.source.copy_(batch.output)
        sums = gated_combine(end, batch, handle, producer, **options)
        end.settle()
        batch.check(sums)
