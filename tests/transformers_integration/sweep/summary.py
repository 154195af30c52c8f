"""The counts of a sweep, for the end of pytest's report and for docs/transformers.md."""

from collections import Counter, defaultdict

MATCHES, REFUSED, STOCK_FAILS, WRONG = "matches", "refused", "fails in stock", "wrong"


def outcome(verdicts):
    """Of one family, from the kind of verdict for each scenario."""
    kinds = set(verdicts.values())
    if WRONG in kinds:
        return "wrong"
    if MATCHES not in kinds:
        return "refused" if REFUSED in kinds else "not run by stock"
    refused = sorted({name.split()[0] for name, kind in verdicts.items() if kind == REFUSED})
    return f"matches, but refuses {' and '.join(refused)}" if refused else "matches"


def lines(verdicts_by_family):
    families, scenarios = defaultdict(list), defaultdict(Counter)
    for family, verdicts in sorted(verdicts_by_family.items()):
        families[outcome(verdicts)].append(family)
        for name, kind in verdicts.items():
            scenarios[name][kind] += 1
    for name, members in sorted(families.items()):
        yield f"{name}: {len(members)}" + ("" if name == "matches" else f" ({' '.join(members)})")
    for name, counts in sorted(scenarios.items()):
        yield f"  {name}: " + ", ".join(f"{count} {kind}" for kind, count in sorted(counts.items()))
