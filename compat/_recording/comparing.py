"""Compare what backends received with a recording, and say what to do about a difference."""

from __future__ import annotations

import difflib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from .._records import Received
from .differences import Difference
from .fields import FIELDS
from .file import Recording, in_order

# With these, a failure stays under twenty lines.
MAX_SENTENCES = 7
MAX_DIFF_LINES = 6
# For a received graph, by operator: where the user's code first uses it.
Places = Mapping[Received, Mapping[str, str]]


class Finding(NamedTuple):
    difference: Difference
    # One of these is None for a graph that is new or missing.
    old: Received | None
    new: Received | None

    @property
    def function(self) -> str:
        graph = self.new or self.old
        return graph.function if graph else ""


def compare(
    recorded: Sequence[Received], received: Sequence[Received], accepted: Collection[str]
) -> list[Finding]:
    """Every graph on each side needs one on the other that it does not differ from."""
    recorded, received = in_order(recorded), in_order(received)
    found: dict[tuple[int, int], list[Finding]] = {}
    for row, old in enumerate(recorded):
        for column, new in enumerate(received):
            if old.function == new.function and _is_same_namesake(old, new, recorded):
                findings = (Finding(difference, old, new) for difference in _differences(old, new))
                found[row, column] = [f for f in findings if not _is_accepted(f, accepted)]

    def distance(pair: tuple[int, int]) -> tuple[bool, bool, int]:
        old, new = recorded[pair[0]], received[pair[1]]
        return old.identity != new.identity, len(old.inputs) != len(new.inputs), len(found[pair])

    rows = set(range(len(recorded))) - {row for (row, _), some in found.items() if not some}
    columns = set(range(len(received))) - {
        column for (_, column), some in found.items() if not some
    }
    result: list[Finding] = []
    for row, column in sorted(found, key=distance):
        if row in rows and column in columns:
            result += found[row, column]
            rows, columns = rows - {row}, columns - {column}
    lone = [Finding(_lone("missing", recorded[row]), recorded[row], None) for row in sorted(rows)]
    lone += [Finding(_lone("new", received[at]), None, received[at]) for at in sorted(columns)]
    return [finding for finding in lone if not _is_accepted(finding, accepted)] + result


def _differences(old: Received, new: Received) -> Iterator[Difference]:
    for field in FIELDS:
        if field.compare and getattr(old, field.name) is not None:
            yield from field.compare(old, new)


def _is_same_namesake(old: Received, new: Received, recorded: Sequence[Received]) -> bool:
    """First use tells apart functions of one name that have the same inputs in other orders."""
    rivals = [
        other
        for other in recorded
        if (other.function, set(other.inputs)) == (old.function, set(old.inputs))
        and other.inputs != old.inputs
    ]
    return old.first_use == new.first_use or all(r.first_use != new.first_use for r in rivals)


def _lone(state: str, graph: Received) -> Difference:
    paths = [item.path for _, item in graph.inputs]
    more = f" and {len(paths) - 4} more" if len(paths) > 4 else ""
    return Difference(
        "graphs", f"a graph is {state}, with the inputs ({', '.join(paths[:4])}{more})"
    )


def _is_accepted(finding: Finding, accepted: Collection[str]) -> bool:
    key, _, operators = finding.difference
    keys = {key, *operators}
    if key in operators or key == "operator_order":
        keys.add("operators")
    keys |= {f"torch.ops.{one}" for one in operators}
    return any(one in accepted or f"{finding.function}: {one}" in accepted for one in keys)


def message(
    findings: Sequence[Finding], recording: Recording, places: Places, name: str, torch: str
) -> str:
    sentences = list(dict.fromkeys(_sentence(finding, places) for finding in findings))
    lines = [f"Backends receive something else on torch {torch} than {name} holds:"]
    lines += [f"  {sentence}" for sentence in sentences[:MAX_SENTENCES]]
    if len(sentences) > MAX_SENTENCES:
        lines.append(f"  and {len(sentences) - MAX_SENTENCES} more differences")
    keys = list(dict.fromkeys(finding.difference.key for finding in findings))
    lines.append(_advice(findings, recording.torch, torch))
    lines.append(
        f"Once the backend copes, keep the other checks with verify(..., accept={keys}), or with "
        f"@pytest.mark.compat_accept({', '.join(map(repr, keys))})."
    )
    return "\n".join([*lines, *_diff(findings)])


def _sentence(finding: Finding, places: Places) -> str:
    place = places.get(finding.new, {}).get(finding.difference.key) if finding.new else None
    where = f", first at {place}" if place else ""
    return f"{finding.function}: {finding.difference.text}{where}"


def _advice(findings: Sequence[Finding], then: str | None, now: str) -> str:
    if then is None:
        return (
            "This older file does not say which torch made it. Verify it on that torch: if it "
            "fails there too, your code has changed and the file is stale. Then record it again."
        )
    changed = sorted({name for finding in findings for name in _changed_code(finding)})
    if changed:
        return (
            f"Your code has changed since the recording ({', '.join(changed[:3])}). If that was "
            f"meant, the file is stale: record it again on torch {then}."
        )
    if then == now:
        return (
            "torch is as it was, so your code, model, inputs or options have changed. If that was "
            "meant, the file is stale: record it again."
        )
    return (
        f"The traced code is as it was on torch {then}. Unless the model, inputs or options have "
        "changed, the cause is torch, and a new recording would only hide it."
    )


def _changed_code(finding: Finding) -> list[str]:
    was, now = (dict((graph and graph.code) or ()) for graph in (finding.old, finding.new))
    return [name for name in was.keys() & now.keys() if was[name] != now[name]]


def _diff(findings: Sequence[Finding]) -> list[str]:
    """The lines of the file that would change, for the first graph that differs."""
    pair = next(((old, new) for _, old, new in findings if old and new), None)
    if pair is None:
        return []
    keys = {finding.difference.key for finding in findings if finding[1:] == pair}
    lines = []
    for field in FIELDS:
        if field.name in keys or field.name == "operators":
            sides = [field.write(getattr(graph, field.name) or ()) for graph in pair]
            if pair[0].operators is not None or field.name != "operators":
                was, now = ([_line(field.name, item) for item in _each(side)] for side in sides)
                changes = list(difflib.unified_diff(was, now, n=0, lineterm=""))[2:]
                lines += [line for line in changes if not line.startswith("@@")]
    more = (
        [f"... and {len(lines) - MAX_DIFF_LINES} more lines"] if len(lines) > MAX_DIFF_LINES else []
    )
    return [f"Recorded (-) and now (+), in {pair[0].function}:", *lines[:MAX_DIFF_LINES], *more]


def _each(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _line(field: str, item: object) -> str:
    return f"  {field} {json.dumps(item, ensure_ascii=False)}"
