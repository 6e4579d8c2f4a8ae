"""Training: `losses` say what is minimised, a `stage` minimises one, `trainer` runs them all."""
