"""Expert-parallel dispatch and combine for PyTorch."""

from shuttle_ep._communicator import Communicator, staging_bytes
from shuttle_ep._error import Error
from shuttle_ep._fp8 import Fp8Rows, MxFp8Rows
from shuttle_ep._results import (
    Combined,
    Dispatched,
    Gate,
    Handle,
    Layout,
    LowLatencyCombined,
    LowLatencyDispatched,
    LowLatencyHandle,
)
from shuttle_ep._training.balance import (
    Balance,
    balanced_rows,
    fetch_weights,
    plan_balance,
    return_gradients,
)
from shuttle_ep._training.clipping import clip_grad_norm_
from shuttle_ep._training.data_parallel import prepare_data_parallel
from shuttle_ep._training.functions import combine, dispatch
from shuttle_ep._training.layer import ExpertParallel

__all__ = [
    "Balance",
    "Combined",
    "Communicator",
    "Dispatched",
    "Error",
    "ExpertParallel",
    "Fp8Rows",
    "Gate",
    "Handle",
    "Layout",
    "LowLatencyCombined",
    "LowLatencyDispatched",
    "LowLatencyHandle",
    "MxFp8Rows",
    "balanced_rows",
    "clip_grad_norm_",
    "combine",
    "dispatch",
    "fetch_weights",
    "plan_balance",
    "prepare_data_parallel",
    "return_gradients",
    "staging_bytes",
]
__version__ = "0.1.0"
