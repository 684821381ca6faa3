"""`shuttle-ep report`: runs every step within the time limit, and writes what they found."""

import json
import sys
import time

from shuttle_ep.cli.report import output, page, summary
from shuttle_ep.cli.report.document import assemble
from shuttle_ep.cli.report.links import Json
from shuttle_ep.cli.report.markup import printable
from shuttle_ep.cli.report.privacy import Redactor, local_names
from shuttle_ep.cli.report.steps import STEPS, Plan
from shuttle_ep.cli.report.supervisor import Outcome, Supervisor, supervise


def report(plan: Plan, path: str, seconds: float, keep_names: bool) -> int:
    """Returns the exit status."""
    paths = output.paths_for(path)
    with supervise(plan) as supervisor:
        if supervisor.is_leader:  # The others may be on hosts where they could not write.
            for one in paths:
                output.expect_writable(one)
        names = local_names()
        if plan.timed.load is not None:
            names[plan.timed.load.path] = "path"
        redactor = Redactor(supervisor.collect("names", names))
        outcomes = _run_steps(supervisor, time.monotonic() + seconds)
        supervisor.stop_workers()
        passed = False
        if supervisor.is_leader:
            document = assemble(outcomes, plan.timed.ranks, None if keep_names else redactor)
            passed = _publish(document, *paths) and document["passed"]
        return supervisor.share_status(0 if passed else 1)


def _run_steps(supervisor: Supervisor, deadline: float) -> dict[str, Outcome]:
    outcomes: dict[str, Outcome] = {}
    for index, (name, step) in enumerate(STEPS.items(), 1):
        # Half of what is left, so that a step that hangs leaves time for the rest.
        seconds = max(deadline - time.monotonic(), 0) / (2 if index < len(STEPS) else 1)
        outcome = outcomes[name] = supervisor.run(step, seconds)
        if supervisor.is_leader and outcome.status != "skipped":
            lines = [f"{name}: {outcome.status}, {outcome.seconds} s", *outcome.errors]
            print(*(printable(line) for line in lines), sep="\n  ", flush=True)
    return outcomes


def _publish(document: Json, page_path: str, json_path: str) -> bool:
    print("", *map(printable, summary.in_words(document)), sep="\n")
    texts = {json_path: json.dumps(document, indent=1) + "\n", page_path: page.render(document)}
    try:
        output.write_all(texts)
    except OSError as error:
        print(f"shuttle-ep: {output.unwritable(page_path, error)}", file=sys.stderr)
        return False
    print(f"\nWrote {page_path!a} and {json_path!a}.", flush=True)
    return True
