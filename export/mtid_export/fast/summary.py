"""The table that `mtid-export --fast` ends with."""

import re
from collections import defaultdict
from collections.abc import Iterable

from mtid_runtime.bundle.manifest import Manifest, Verification


def summary_rows(manifest: Manifest) -> list[tuple[str, str, str]]:
    """What is compared, the fast bundle, and the exact FP32 bundle."""
    fast = manifest.fast
    assert fast is not None
    dropped = [(name, "") for name in _numbers_joined(fast.dropped)] or [("none", "")]
    rows = [("" if index else "Dropped", *row) for index, row in enumerate(dropped)]
    ranks = sorted(rank for _, rank in fast.narrowed)
    narrowed = f"{len(ranks)}, to a rank of at most {ranks[-1]}" if ranks else "none"
    rows.append(("Layers narrowed", narrowed, ""))
    if manifest.schedule:
        rows.append(("DDIM steps", str(manifest.ddim_steps), str(len(fast.untouched_times))))
    on_cpu = fast.precision + _kept_wider(manifest.verification[fast.precision])
    megabytes = (f"{count / 1e6:.1f}" for count in (fast.weight_bytes, fast.exact_weight_bytes))
    rows += [
        ("Precision on a CPU", on_cpu, "fp32"),
        ("MB read per plan", next(megabytes), next(megabytes)),
    ]
    for precision, result in manifest.verification.items():
        kept = f"{result.plan_agreement:.1f}% (needs {fast.min_agreement:g}%)"
        rows.append((f"Plans kept in {precision}", kept, ""))
    variety = (f"{fast.distinct_plans:.2f}", f"{fast.exact_distinct_plans:.2f}")
    time = f"{fast.plan_ms:.2f}, {fast.exact_plan_ms / fast.plan_ms:.1f} times as fast"
    return [
        *rows,
        (f"Alternatives in {fast.samples} samples", *variety),
        ("ms per plan on this CPU", time, f"{fast.exact_plan_ms:.2f}"),
    ]


def _kept_wider(result: Verification) -> str:
    wider = {"fp32": result.kept_in_fp32, "int8": result.kept_in_int8}
    return "".join(f"; {', '.join(parts)} in {name}" for name, parts in wider.items() if parts)


def _numbers_joined(layers: Iterable[str]) -> list[str]:
    """`blocks.2.conv` and `blocks.5.conv` become `blocks.{2,5}.conv`."""
    numbers: dict[tuple[str, str], set[int]] = defaultdict(set)
    names = set()
    for layer in layers:
        if match := re.fullmatch(r"(.*?\.)(\d+)(\..*|)", layer):
            numbers[match[1], match[3]].add(int(match[2]))
        else:
            names.add(layer)
    for (before, after), found in numbers.items():
        listed = ",".join(map(str, sorted(found)))
        names.add(before + (listed if len(found) == 1 else f"{{{listed}}}") + after)
    return sorted(names)
