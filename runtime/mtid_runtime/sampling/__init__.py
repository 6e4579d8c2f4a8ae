"""Plans from a bundle's planning graphs: the noise, and the way from scores to steps."""
