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
    """Return the differences, pairing each recorded graph with the nearest received one."""
    recorded, received = in_order(recorded), in_order(received)
    by_pair: dict[tuple[int, int], list[Finding]] = {}
    for row, old in enumerate(recorded):
        for column, new in enumerate(received):
            if old.function == new.function and _is_same_namesake(old, new, recorded):
                findings = (Finding(difference, old, new) for difference in _differences(old, new))
                by_pair[row, column] = [f for f in findings if not _is_accepted(f, accepted)]

    def distance(pair: tuple[int, int]) -> tuple[bool, bool, int]:
        row, column = pair
        old, new = recorded[row], received[column]
        return old.identity != new.identity, len(old.inputs) != len(new.inputs), len(by_pair[pair])

    rows = set(range(len(recorded))) - {
        row for (row, _), differences in by_pair.items() if not differences
    }
    columns = set(range(len(received))) - {
        column for (_, column), differences in by_pair.items() if not differences
    }
    result: list[Finding] = []
    for row, column in sorted(by_pair, key=distance):
        if row in rows and column in columns:
            result += by_pair[row, column]
            rows, columns = rows - {row}, columns - {column}
    unpaired = [
        Finding(_unpaired("missing", recorded[row]), recorded[row], None) for row in sorted(rows)
    ]
    unpaired += [
        Finding(_unpaired("new", received[column]), None, received[column])
        for column in sorted(columns)
    ]
    return [finding for finding in unpaired if not _is_accepted(finding, accepted)] + result


def _differences(old: Received, new: Received) -> Iterator[Difference]:
    for field in FIELDS:
        if field.compare and getattr(old, field.name) is not None:
            yield from field.compare(old, new)


def _is_same_namesake(old: Received, new: Received, recorded: Sequence[Received]) -> bool:
    """Tell whether two graphs of one name are the same function's, by first use."""
    rivals = [
        other
        for other in recorded
        if (other.function, set(other.inputs)) == (old.function, set(old.inputs))
        and other.inputs != old.inputs
    ]
    return old.first_use == new.first_use or all(r.first_use != new.first_use for r in rivals)


def _unpaired(state: str, graph: Received) -> Difference:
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
    keys |= {f"torch.ops.{name}" for name in operators}
    return any(name in accepted or f"{finding.function}: {name}" in accepted for name in keys)


def message(
    findings: Sequence[Finding], recording: Recording, places: Places, name: str, torch: str
) -> str:
    """Return the text of a failure of `verify`."""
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
    """Return what has probably changed, the code or torch, and what to do about it."""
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
    """Return the lines of the file that would change, for the first graph that differs."""
    first = next((finding for finding in findings if finding.old and finding.new), None)
    if first is None or first.old is None:
        return []
    pair = first.old, first.new
    keys = {finding.difference.key for finding in findings if (finding.old, finding.new) == pair}
    if first.old.operators is not None:
        keys.add("operators")
    lines = []
    for field in FIELDS:
        if field.name in keys:
            sides = [field.write(getattr(graph, field.name) or ()) for graph in pair]
            was, now = ([_line(field.name, item) for item in _as_list(side)] for side in sides)
            changes = list(difflib.unified_diff(was, now, n=0, lineterm=""))[2:]
            lines += [line for line in changes if not line.startswith("@@")]
    more = (
        [f"... and {len(lines) - MAX_DIFF_LINES} more lines"] if len(lines) > MAX_DIFF_LINES else []
    )
    return [f"Recorded (-) and now (+), in {first.function}:", *lines[:MAX_DIFF_LINES], *more]


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _line(field: str, item: object) -> str:
    return f"  {field} {json.dumps(item, ensure_ascii=False)}"
