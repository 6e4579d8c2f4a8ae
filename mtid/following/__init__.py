"""`mtid follow`: the steps of finished recordings, as a timeline, a plot and rows of labels."""
