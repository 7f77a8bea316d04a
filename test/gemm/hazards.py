"""Finds where SASS writes a register that a wgmma in flight has yet to read.

Only ptxas keeps those registers from being reused, and the hardware does not check it. So a fault
shows only when one warp runs well ahead of its warpgroup.
"""

import re

_LINE = re.compile(r"^(?:(\.L_\w+):|\s+/\*[0-9a-f]+\*/\s+(@\S+ )?(\S+) ?(.*?) ?;)", re.MULTILINE)


def _written(name, operands):
    first = re.match(r"(?:U?P\w+, )?R(\d+)\b", operands)
    if not first or name.startswith(("ISETP", "FSETP", "HSETP", "DSETP", "R2UR", "R2P", "FCHK")):
        return set()
    is_pair = re.search(r"\.64|\.WIDE|^CS2R$|LDSM.*\.2$", name)
    count = 4 if re.search(r"\.128|LDSM.*\.4$", name) else 2 if is_pair else 1
    return set(range(int(first[1]), int(first[1]) + count))


def overwritten_fragments(sass):
    """Returns those instructions. It follows every branch both ways."""
    steps, labels = [], {}
    for label, predicate, name, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(steps)
        else:
            steps.append((predicate, name, operands))
    # A state has the registers of each committed group, and last those of the open one.
    pending, seen, found = [(0, (frozenset(),))], set(), {}
    while pending:
        if (state := pending.pop()) in seen:
            continue
        seen.add(state)
        place, groups = state
        predicate, name, operands = steps[place]
        if "GMMA." in name:
            if fragment := re.match(r"R\d+, R(\d+)", operands):
                own = range(int(fragment[1]), int(fragment[1]) + 4)
                groups = (*groups[:-1], groups[-1].union(own))
            groups = (*groups, *[frozenset()] * operands.endswith("gsb0"))[-8:]
        elif name.startswith("WARPGROUP.DEPBAR"):
            groups = groups[-1 - int(operands.split(", ")[1], 16) :]
        elif any(_written(name, operands) & each for each in groups):
            found[place] = f"{name} {operands}"
        if name.startswith("BRA"):
            pending.append((labels[re.search(r"\.L_\w+", operands)[0]], groups))
        is_conditional = predicate or (name.startswith("BRA") and not operands.startswith("`"))
        if is_conditional or not name.startswith(("BRA", "EXIT", "RET")):
            pending += [(place + 1, groups)] * (place + 1 < len(steps))
    return [found[place] for place in sorted(found)]
