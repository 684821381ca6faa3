"""Prints what the ranks found. Ranks that found the same share a line."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from shuttle_ep.cli.common.nodes import Nodes
from shuttle_ep.cli.doctor.findings import Finding, RankReport
from shuttle_ep.cli.doctor.host import Gpu, Host, Library, Missing
from shuttle_ep.cli.doctor.paths import MEANINGS, Paths
from shuttle_ep.cli.inspect.findings import _ranks

_MAX_DRAWN_RANKS = 32
_MAX_NAMES = 8
_MAX_VARIANTS = 16  # Of one part. Hosts can all differ, as in their NICs' names.
_FILE_WIDTH = 160


def print_summary(reports: list[RankReport], findings: dict[Finding, list[int]]) -> None:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _FILE_WIDTH
    console.print(_table(("Part", "On", "Found"), inventory(reports)))
    paths = [report.paths for report in reports if isinstance(report.paths, Paths)]
    if len(paths) == len(reports):
        _print_paths(console, paths)
    for finding, ranks in findings.items():
        label, style = ("Problem", "bold red") if finding.fatal else ("Warning", "yellow")
        rest = _plain(f" on {name_ranks(ranks, len(reports))}: {finding.text}.")
        console.print(Text.assemble((label, style), rest), soft_wrap=True)
    verdict = "Shuttle starts on these ranks. To verify its results, run shuttle-ep check."
    if any(finding.fatal for finding in findings):
        verdict = "Shuttle cannot work as it is set up."
    console.print(Text(verdict), soft_wrap=True)


def inventory(reports: list[RankReport]) -> Iterator[tuple[str, str, str]]:
    """A part, the ranks, and what they found of it."""
    yield "Hosts", "", _some(dict.fromkeys(report.host.name for report in reports))
    parts: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, report in enumerate(reports):
        for part, text in _describe(report):
            parts[part][text].append(rank)
    for part, variants in parts.items():
        for index, (text, ranks) in enumerate(list(variants.items())[:_MAX_VARIANTS]):
            yield "" if index else part, name_ranks(ranks, len(reports)), text
        if len(variants) > _MAX_VARIANTS:
            yield "", "the others", f"{len(variants) - _MAX_VARIANTS} more variants"


def _describe(report: RankReport) -> Iterator[tuple[str, str]]:
    host, gpus = report.host, report.host.found_gpus
    yield "Back end", "CPU" if report.gpu is None else "CUDA"
    yield "GPUs", _cause(host.gpus) if isinstance(host.gpus, Missing) else _models(gpus)
    if len(gpus) > 1:
        gaps = [f"{i} to {_some(map(str, gpu.unreachable))}" for i, gpu in enumerate(gpus)]
        gaps = [gap for gap, gpu in zip(gaps, gpus, strict=True) if gpu.unreachable]
        yield "Peer access", f"none from GPU {'; '.join(gaps)}" if gaps else "between all GPUs"
    if gpus:
        yield "GPUDirect", _gpudirect(host)
    kinds = ((nic.kind if nic.active else "no active port", nic.name) for nic in host.nics)
    nics = "; ".join(f"{', '.join(names)} ({kind})" for kind, names in _grouped(kinds).items())
    yield "RDMA NICs", nics or "none"
    if host.nearest_nics:
        yield "Nearest NIC", ", ".join(f"GPU {i}: {n}" for i, n in enumerate(host.nearest_nics))
    for title, library in host.ports.items():
        yield title, _cause(library) if isinstance(library, Missing) else _offers(library)
    locked = "unlimited" if host.locked_bytes is None else f"{host.locked_bytes >> 10:,} KiB"
    files = "unlimited" if host.open_files is None else f"{host.open_files:,}"
    yield "Limits", f"locked memory {locked}, open files {files}"
    yield "Variables", " ".join(map("=".join, host.variables.items())) or "none"
    if isinstance(report.paths, Paths) and report.paths.port:
        yield "Network", report.paths.port


def _cause(missing: Missing) -> str:
    """The remedy is for the findings, where it matters."""
    return f"none: {missing.reason.partition('; ')[0]}"


def _models(gpus: list[Gpu]) -> str:
    models = Counter(
        f"{gpu.name} (sm_{gpu.architecture}, {gpu.sms} SMs, {gpu.memory_bytes / 2**30:.0f} GiB)"
        for gpu in gpus
    )
    return ", ".join(f"{count} x {model}" for model, count in models.items()) or "none"


def _gpudirect(host: Host) -> str:
    gpus = host.found_gpus
    rdma, dma_buf = sum(gpu.rdma for gpu in gpus), sum(gpu.dma_buf for gpu in gpus)
    return (
        f"RDMA on {rdma} of {len(gpus)} GPUs, dma-buf on {dma_buf};"
        f" nvidia-peermem is {'' if host.peermem else 'not '}loaded"
    )


def _offers(library: Library) -> str:
    if library.offers is None:
        return library.version
    nics = _grouped(
        (offer.provider + " with GPU memory" * offer.gpu_memory, offer.nic)
        for offer in library.offers
    )
    offers = [f"{provider} on {_some(names)}" for provider, names in nics.items()]
    return f"{library.version}: " + (" | ".join(offers) or "no provider that suits")


def _print_paths(console: Console, paths: list[Paths]) -> None:
    ranks, size = len(paths), paths[0].ranks_per_node
    shape = Nodes(ranks // size, size, {}).describe()
    if size < ranks:
        shape += " on rails" if paths[0].rails else " in a mesh"
    elif ranks > 1:
        shape += ". The network is not used; SHUTTLE_RANKS_PER_NODE=1 tries it between these ranks"
    console.print(Text(f"{shape}."), soft_wrap=True)
    letters = "".join(one.letters for one in paths)
    rows = [
        (key, f"{letters.count(key):,}", "{} to {}".format(*divmod(letters.find(key), ranks)), way)
        for key, way in MEANINGS.items()
        if key in letters
    ]
    if not rows:
        return
    console.print(_table(("Path", "Pairs", "Such as", "Through"), rows))
    if ranks <= _MAX_DRAWN_RANKS:
        # Each letter takes two columns, so that 32 ranks fit a terminal; a rank's tens stand above.
        tens = " ".join(str(rank // 10 or " ") for rank in range(ranks))
        lines = [f"{'':9}{tens}"] * (ranks > 10)
        lines.append("From, to " + " ".join(str(rank % 10) for rank in range(ranks)))
        lines += [f"{rank:>8} {' '.join(one.letters)}" for rank, one in enumerate(paths)]
        console.print(Text("\n".join(lines) + "\n"), soft_wrap=True)


def _table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*map(_plain, row))
    return table


def _plain(text: str) -> Text:
    """Neither rich nor the terminal may act on what the system called something."""
    return Text("".join(one if one.isprintable() else ascii(one)[1:-1] for one in text))


def name_ranks(ranks: list[int], everyone: int) -> str:
    return "all ranks" if len(ranks) == everyone > 1 else _ranks(ranks)


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    more = len(listed) - _MAX_NAMES
    return ", ".join(listed[:_MAX_NAMES]) + (f" and {more} more" if more > 0 else "")


def _grouped(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The distinct values of each key, in their order."""
    groups: dict[str, list[str]] = defaultdict(list)
    for key, value in dict.fromkeys(pairs):
        groups[key].append(value)
    return groups
