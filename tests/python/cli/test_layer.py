"""`shuttle-ep bench --model` times a layer, and notices when its results are wrong."""

import contextlib
import io
import json
from unittest import mock

import pytest
import torch

from shuttle_ep import ExpertParallel
from shuttle_ep.cli.bench.layer.command import LayerBench
from shuttle_ep.cli.common import ranks
from shuttle_ep.cli.common.errors import WrongResultError
from shuttle_ep.cli.common.workload import ExpertLoad, Workload
from tests.python.cli.test_main import run_python
from tests.python.harness.pool import on_ranks
from tests.python.harness.rank import environment

pytestmark = pytest.mark.lengthy

SHARE = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"


def printed_by(rank, work, sms=None):
    bench = LayerBench("olmoe", work, 32, sms, repeats=1, as_json=False)
    with contextlib.redirect_stdout(io.StringIO()) as printed, torch.no_grad():
        assert bench(ranks.LocalRanks([rank.group], False))
    return printed.getvalue()


def test_each_model_is_a_run_in_which_a_rank_has_an_eighth_of_the_experts():
    flags = "--model olmoe qwen3-30b --ranks 2 --hidden 64 --intermediate 32 --repeats 1 --json"
    reports = list(map(json.loads, run_python(f"-m shuttle_ep bench {flags}").splitlines()))
    keys = ("version", "method", "model", "experts", "topk", "hidden", "intermediate")
    assert [[report[key] for key in keys] for report in reports] == [
        [1, "layer", "olmoe", 16, 8, 64, 32],
        [1, "layer", "qwen3-30b", 32, 8, 64, 32],
    ]
    for report in reports:
        names = [result["operation"] for result in report["results"]]
        assert names == ["forward", "forward and backward"]
        for result in report["results"]:
            ratio = result["microseconds"] / result["experts_microseconds"]
            assert result["times_experts"] == pytest.approx(ratio, abs=1e-3)


@on_ranks(2)
def test_the_table_has_a_row_for_each_sms_and_gives_the_imbalance(rank):
    load = ExpertLoad("loads.csv", "0", (1, 1, 0, 1, 0))  # Every token chooses all three.
    printed = printed_by(rank, Workload(2, 24, 64, 5, 3, 0, load), sms=[1, 2])
    if rank.index == 0:
        assert printed.count("forward and backward") == 2
        assert "fullest rank had 1.33 times" in printed
    else:
        assert printed == ""


def with_one_gradient_doubled(tensor):
    tensor = tensor.clone()
    if tensor.requires_grad:
        scale = 1 + (torch.arange(len(tensor), device=tensor.device) == 5)
        tensor.register_hook(lambda gradient: gradient * scale[:, None])
    return tensor


def without_one_expert(ids):
    ids = ids.clone()
    ids[5, 0] = -1
    return ids


@pytest.mark.parametrize("name", ["output", "gradient of x", "gradient of the weights"])
@on_ranks(1)
def test_one_wrong_token_is_noticed(rank, name):
    real = ExpertParallel.forward

    def forward(layer, x, ids, weights):
        return real(
            layer,
            with_one_gradient_doubled(x) if name == "gradient of x" else x,
            without_one_expert(ids) if name == "output" else ids,
            with_one_gradient_doubled(weights) if name == "gradient of the weights" else weights,
        )

    with (
        mock.patch.object(ExpertParallel, "forward", forward),
        pytest.raises(WrongResultError, match=f"the layer's {name} for token 5 is off"),
    ):
        printed_by(rank, Workload(1, 24, 64, 5, 2, 0, None))


@pytest.mark.parametrize(
    ("requested", "cards", "variables", "share"),
    [
        (8, 1, {}, "12.5"),
        (5, 2, {}, "33.3"),
        (None, 1, {"RANK": 0, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4, "MASTER_ADDR": "a"}, "25.0"),
        (None, 8, {}, None),
        (8, 8, {}, None),
        (8, 0, {}, None),
        (8, 1, {SHARE: 10}, None),
    ],
)
def test_only_ranks_that_share_a_gpu_are_held_to_a_share(requested, cards, variables, share):
    with environment(**variables), mock.patch("torch.cuda.device_count", return_value=cards):
        assert ranks.mps_shares(requested).get(SHARE) == share
