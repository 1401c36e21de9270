"""Write the message of a failed `verify`: what differs, the likely cause, and what to do."""

from __future__ import annotations

import difflib
import json
from collections.abc import Mapping, Sequence

from ..._records import Received
from .comparing import Finding
from .fields import FIELDS
from .file import Recording

# With these, a failure stays under twenty lines.
MAX_SENTENCES = 7
MAX_DIFF_LINES = 6
# For a received graph, by operator: where the user's code first uses it.
Places = Mapping[Received, Mapping[str, str]]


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
    is_moved = finding.old and finding.old.function != finding.function
    earlier_name = f" (recorded as {finding.old.function})" if finding.old and is_moved else ""
    return f"{finding.function}{earlier_name}: {finding.difference.text}{where}"


def _advice(findings: Sequence[Finding], then: str | None, now: str) -> str:
    """Return what has probably changed, the code or torch, and what to do about it."""
    changed = sorted({name for finding in findings for name in _changed_code(finding)})
    if then is None:
        return (
            "This older file does not say which torch made it. Verify it on that torch: if it "
            "fails there too, your code has changed and the file is stale. Then record it again."
        )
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
