"""Export a checkpoint as a bundle, which appears only once every precision has been verified."""

from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import numpy as np

from mtid.checkpoint import STORED_QUERIES, Checkpoint, load_checkpoint
from mtid.models.base import DDIM_STEPS
from mtid_export.destination import check_bundle_output, weights_sha256
from mtid_export.draft import Draft
from mtid_export.encoder import export_encoder
from mtid_export.fast import MIN_AGREEMENT, Wishes, write_fast
from mtid_export.precision.lowering import Kept
from mtid_export.queries import Queries, queries_for_search, queries_like_unseen
from mtid_export.speed import say_if_slower
from mtid_export.step_search import search_steps
from mtid_export.tracing import model_graphs
from mtid_export.verification import reference_answers, stored_answers
from mtid_runtime.bundle import Bundle
from mtid_runtime.bundle.manifest import Manifest, QueryCounts, Source
from mtid_runtime.core.atomic import publish, sole_writer
from mtid_runtime.core.checksums import sha256_of
from mtid_runtime.core.precisions import TABLE, Precision
from mtid_runtime.errors import InputError

DEFAULT_PRECISIONS: tuple[Precision, ...] = ("fp32", "fp16")
_AUTO_AGREEMENT = 99.0


def export_bundle(
    checkpoint: str | Path,
    out: str | Path | None = None,
    *,
    fast: bool = False,
    precisions: Sequence[Precision] | None = None,
    data: str | Path | None = None,
    ddim_steps: int | Literal["auto"] | None = None,
    min_agreement: float | None = None,
    encoder: str | None = None,
    force: bool = False,
) -> Bundle:
    """Write `out`, by default the checkpoint's name with `.bundle`. It builds no engines.

    The bundle is exact, in FP32 and FP16 with ten steps, unless `precisions` or `ddim_steps` says
    otherwise. With `fast`, a search chooses whichever of those is not given, and cuts the model
    down, as far as `min_agreement` allows. A bundle from other weights is replaced only with
    `force`.
    """
    if precisions is not None and not (precisions and set(precisions) <= set(TABLE)):
        raise InputError(f"precisions must be a list from {', '.join(TABLE)}, not {precisions!r}.")
    if min_agreement is not None and not 0 <= min_agreement <= 100:
        raise InputError(f"--min-agreement must be from 0 to 100 percent, not {min_agreement}.")
    loaded, path = load_checkpoint(checkpoint), Path(checkpoint)
    model, spec = loaded.model, loaded.model.problem.encoder
    out = path.with_suffix(".bundle") if out is None else Path(out)
    source = Source(path.name, sha256_of(path), version("mtid"), weights_sha256(model))
    check_bundle_output(out, source, force)
    if encoder is not None and spec is None:
        raise InputError(f"--encoder does not apply: {path} was not trained on `mtid features`.")
    fixed_steps = None if ddim_steps == "auto" else ddim_steps
    model.schedule(DDIM_STEPS if fixed_steps is None else fixed_steps)  # refuses a bad count
    if fast and (fixed_steps or 0) > DDIM_STEPS:
        raise InputError(f"--fast takes at most {DDIM_STEPS} DDIM steps, not {fixed_steps}.")
    with sole_writer(out), publish(out) as folder:
        folder.mkdir()
        search = queries_for_search(loaded, data) if fast else None
        queries, counts = (
            (search.judge, search.judged_on) if search else queries_like_unseen(loaded, data)
        )
        if ddim_steps == "auto" and counts.random:
            raise InputError(
                "--ddim-steps auto needs real queries, and this checkpoint stores none. Add --data."
            )
        exported_encoder = export_encoder(spec, encoder) if spec else None
        draft, manifest = Draft(folder, model, model_graphs(model), source, exported_encoder), None
        if search:
            least = MIN_AGREEMENT if min_agreement is None else min_agreement
            wishes = Wishes(least, fixed_steps, tuple(dict.fromkeys(precisions or ())))
            manifest, ddim_steps = write_fast(draft, search, wishes), None
        if manifest is None:
            asked = (precisions or DEFAULT_PRECISIONS, ddim_steps or DDIM_STEPS, min_agreement)
            manifest = _write_exact(draft, loaded, queries, counts, *asked)
        check_bundle_output(out, source, force)  # minutes may have passed
    return Bundle(out, manifest)


def _write_exact(
    draft: Draft,
    loaded: Checkpoint,
    queries: Queries,
    counts: QueryCounts,
    precisions: Sequence[Precision],
    ddim_steps: int | Literal["auto"],
    min_agreement: float | None,
) -> Manifest:
    search = None
    if ddim_steps == "auto":
        draft.write("fp32", Kept())
        least = _AUTO_AGREEMENT if min_agreement is None else min_agreement
        search = search_steps(draft.bundle, loaded.model, queries, least)
        ddim_steps = len(search.agreement)
    draft.set_steps(ddim_steps)
    reference = reference_answers(loaded.model, queries, ddim_steps)
    if "int4" in precisions:
        training = loaded.queries.numpy()
        ends = training.swapaxes(0, 1) if len(training) else (queries.start, queries.goal)
        draft.calibrate(*(np.ascontiguousarray(end[:STORED_QUERIES]) for end in ends))
    # FP32 is verified even if it is not kept, since a wrong graph could pass on plans alone.
    for precision in dict.fromkeys(["fp32", *precisions]):
        least = TABLE[precision].min_agreement if min_agreement is None else min_agreement
        draft.require(precision, queries, reference, least)
        say_if_slower(draft.bundle, precision, queries)
    selftest = stored_answers(draft.bundle, queries, reference)
    return draft.finish(precisions, selftest, step_search=search, judged_on=counts)
