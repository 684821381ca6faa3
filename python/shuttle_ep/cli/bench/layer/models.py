"""The sizes of some models' layers."""

from dataclasses import dataclass

# A rank holds the experts that it would in a group of this size, however many ranks there are. Its
# experts then get as many rows each as they would there.
GROUP_SIZE = 8


@dataclass(frozen=True)
class Model:
    tokens: int  # A rank's batch.
    hidden: int
    intermediate: int
    experts: int
    topk: int


MODELS = {
    "deepseek-v3": Model(tokens=4096, hidden=7168, intermediate=2048, experts=256, topk=8),
    "qwen3-30b": Model(tokens=8192, hidden=2048, intermediate=768, experts=128, topk=8),
    "olmoe": Model(tokens=8192, hidden=2048, intermediate=1024, experts=64, topk=8),
}
