"""The name of HybridEP's native module, which Megatron-Core probes and does not call."""

__all__ = ["HybridEpConfigInstance"]


class HybridEpConfigInstance:
    """That it has a `topk` tells callers that dispatch takes expert ids with dense `probs`."""

    topk = 0
