"""Plans from a bundle's planning graphs: `noise`, and the `sampler` that runs them and votes."""
