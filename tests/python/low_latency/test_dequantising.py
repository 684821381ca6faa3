"""The functions that the page on formats gives for reading quantised rows."""

import re
from pathlib import Path

import pytest
import torch

import shuttle_ep
from tests.python.harness.draw import Draw
from tests.python.harness.pool import on_ranks

MANUAL = Path(__file__).parents[3] / "docs" / "formats.md"
TOKENS = 140  # More than a tile.


def functions_of_the_manual():
    code = re.search(r"## Dequantising.*?```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    names = {"torch": torch, "shuttle_ep": shuttle_ep}
    exec(code, names)
    return names


def exact_rows(rank, hidden):
    """Both formats hold them exactly, with scales that differ between rows and groups."""
    draw = Draw(rank.device, hidden)
    groups = draw.integers(-4, 4, TOKENS, hidden // 16, 16).float()
    groups[:, :, 0] = 6
    return (groups * 2.0 ** draw.integers(0, 3, TOKENS, hidden // 16, 1)).flatten(1).bfloat16()


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
@on_ranks(1)
def test_they_read_every_layout_of_both_modes(rank, format):
    manual = functions_of_the_manual()
    dequantize = manual[f"dequantize_{format}"]
    g = (torch.full((), 2.0, device=rank.device),) if format == "nvfp4" else ()
    options = {"num_experts": 2, "format": format, "global_scale": g[0] if g else None}
    ids = torch.ones(TOKENS, 1, dtype=torch.int64, device=rank.device)
    staging = shuttle_ep.staging_bytes(1, TOKENS, 288, 1)
    with rank.communicator(staging_bytes=staging) as comm:
        for hidden in (32, 288):  # One word, and a last word that is not full.
            x = exact_rows(rank, hidden)
            arrivals = []
            for column_major in (False, True):
                got = comm.dispatch(x, ids, column_major_scales=column_major, **options)
                arrivals.append((got.x, got.scales))
            for layout in ("row_major", "column_major", "tiled"):
                got = comm.low_latency_dispatch(
                    x, ids, max_tokens=TOKENS, scale_layout=layout, **options
                )
                scales = manual["untile"](got.scales) if layout == "tiled" else got.scales
                arrivals.append((got.x[1], scales[1, :TOKENS]))
            for rows, scales in arrivals:
                assert torch.equal(dequantize(rows, scales, *g).float(), x.float())
