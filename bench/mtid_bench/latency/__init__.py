"""Time ways to plan: `lineup` picks `contenders`, `measure` takes turns among their `worker`s."""
