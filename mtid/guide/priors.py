"""The terms of a new guide, with the weights that its fit starts from.

With one video a task, these weights are all that a guide has. docs/guide.md says what each term is
worth.
"""

from mtid_runtime.bundle.knowledge import ApproachTerm, ConfidenceTerm, StepTerm, Term, Weights
from mtid_runtime.routing.features import OF_CONTEXT, OF_PROGRESS


def prior_weights() -> Weights:
    order = tuple(
        StepTerm(name, feature.prior)
        for name, feature in (OF_CONTEXT | OF_PROGRESS).items()
        if feature.prior is not None
    )
    # The camera tells most about the first step, so order has another weight there.
    first = tuple(StepTerm(term.feature, 0.0, depth=0) for term in order)
    # What looks just done has no say in the first step. Features that saw the training labels
    # make it seem to tell, even in held-out videos, and it then overrules a known history.
    start = (
        StepTerm("like next", 1.5, depth=0),
        StepTerm("soon", 1.0, depth=0),
        StepTerm("log soon", 0.3, depth=0),
        StepTerm("second", 0.4, depth=1),
        StepTerm("like just done", 0.0, depth=1),
        StepTerm("log soon", 0.3, depth=1),
        StepTerm("log soon", 0.3, depth=2),
        StepTerm("log soon", 0.0, end_only=True),
    )
    task = (
        Term("videos", 1.0),
        Term("history", 0.7),
        Term("start task", 0.3),
        Term("start like task", 0.5),
        Term("start like next", 1.0),
    )
    goal = Term("goal task", 0.3), Term("goal like task", 0.5), Term("goal like just done", 1.0)
    return Weights(
        step_with_history=(*order, *first, *start),
        step_without_history=(*order, *start),
        step_blind=order,
        task_from_start=task,
        task_from_both=(*task, *goal),
        arrival=(Term("like just done", 2.0), Term("lately", 0.5)),
        approach=(ApproachTerm("lately", 0.0, before_last=1),),
        closing=(Term("bias", -1.0), Term("just done", 1.0), Term("log just done", 0.4)),
        reached_named=(Term("bias", -1.0), Term("usually over", 0.6), Term("just done", 0.5)),
        reached_seen=(
            Term("bias", -2.0),
            Term("usually over", 0.6),
            Term("apart", -1.0),
            Term("just done", 0.5),
            Term("like just done", 1.0),
        ),
        route_confidence=(
            ConfidenceTerm("bias", 0.0),
            ConfidenceTerm("whole", 0.9),
            ConfidenceTerm("bias", 0.0, history="known"),
            ConfidenceTerm("whole", 0.0, history="known"),
            ConfidenceTerm("few videos", -0.5),
        ),
        next_confidence=(
            ConfidenceTerm("bias", 0.0),
            ConfidenceTerm("first", 0.6),
            ConfidenceTerm("first alone", 0.3),
            ConfidenceTerm("bias", 0.0, history="known"),
            ConfidenceTerm("first", 0.0, history="known"),
            ConfidenceTerm("few videos", -0.5),
        ),
    )
