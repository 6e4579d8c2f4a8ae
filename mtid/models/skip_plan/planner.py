"""Skip-Plan: decode the sub-chains (a_1, a_t, a_T), then merge them."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.nn import functional

from mtid.data.windows import sub_chain_positions
from mtid.models.base import ROWS_PER_PASS, Batch, Objective, PlannerModel, PlanOutput, best_steps
from mtid.models.skip_plan import DecoderConfig, SkipPlanConfig
from mtid.problem import Problem
from mtid_runtime.core.observations import OBSERVATION_SECONDS


class Mlp(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.hidden, self.output = nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.output(self.hidden(x).relu())
        return out


class SubChainDecoder(nn.Module):
    def __init__(self, config: DecoderConfig, horizon: int, steps: int) -> None:
        super().__init__()
        # Of the T + 1 queries, the first and the last are the start and the goal.
        self.queries = nn.Parameter(torch.randn(horizon - 1, config.width))
        self.memory = nn.Parameter(torch.randn(horizon + 1, config.width))
        sizes = (config.width, config.heads, config.feed_forward, config.dropout)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(*sizes, batch_first=True, norm_first=True)
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.width)
        self.head = Mlp(config.width, config.width // 2, steps)

    def forward(self, ends: Tensor) -> Tensor:
        """Start and goal embeddings (B, 2, width) to the sub-chain's vectors (B, 3, width)."""
        batch = ends.shape[0]
        x = torch.cat([ends[:, :1], self.queries.expand(batch, -1, -1), ends[:, 1:]], dim=1)
        for layer in self.layers:
            x = layer(x, self.memory.expand(batch, -1, -1))
        vectors: Tensor = self.norm(x[:, :3])
        return vectors


class Accumulator(nn.Module):
    def __init__(self, width: int, horizon: int, steps: int) -> None:
        super().__init__()
        self.horizon = horizon
        joined = (horizon - 2) * horizon
        self.mix = Mlp(joined, 2 * joined, horizon)
        self.head = Mlp(width, width // 2, steps)

    def forward(self, sub_chains: list[Tensor]) -> Tensor:
        chains = []
        for vectors, positions in zip(sub_chains, sub_chain_positions(self.horizon), strict=True):
            chains.append(torch.eye(self.horizon).to(vectors)[:, positions] @ vectors)
        mixed = self.mix(torch.cat(chains, dim=1).transpose(1, 2)).transpose(1, 2)
        logits: Tensor = self.head(mixed)
        return logits


class SkipPlanNetwork(nn.Module):
    def __init__(self, config: DecoderConfig, problem: Problem) -> None:
        super().__init__()
        horizon, steps = problem.horizon, len(problem.steps)
        row_width = problem.observation_dim // OBSERVATION_SECONDS
        self.embed = Mlp(row_width, config.width, config.width)
        self.merge = Mlp(OBSERVATION_SECONDS, 4 * OBSERVATION_SECONDS, 1)
        self.decoders = nn.ModuleList(
            SubChainDecoder(config, horizon, steps) for _ in range(horizon - 2)
        )
        self.accumulator = Accumulator(config.width, horizon, steps) if horizon > 3 else None

    def forward(self, start: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Logits of the whole chain (B, T, A) and of the sub-chains (B, T − 2, 3, A)."""
        rows = torch.stack([start, goal], dim=1).reshape(start.shape[0], 2, OBSERVATION_SECONDS, -1)
        ends = self.merge(self.embed(rows).transpose(2, 3)).squeeze(3)
        vectors, logits = [], []
        for decoder in self.decoders:
            assert isinstance(decoder, SubChainDecoder)
            vectors.append(decoder(ends))
            logits.append(decoder.head(vectors[-1]))
        whole = logits[0] if self.accumulator is None else self.accumulator(vectors)
        return whole, torch.stack(logits, dim=1)


def focal_loss(logits: Tensor, target: Tensor, gamma: float) -> Tensor:
    surprise = functional.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none")
    # The floor keeps the gradient finite for gamma below 1.
    miss: Tensor = (1 - torch.exp(-surprise)).clamp(min=1e-12)
    return (miss.pow(gamma) * surprise).mean()


class SkipPlanner(PlannerModel):
    """One pass, with no task and no noise: every sample is the same plan."""

    def __init__(self, config: SkipPlanConfig, problem: Problem) -> None:
        super().__init__(config, problem)
        self.network = SkipPlanNetwork(config.skip_plan, problem)

    def _sample(
        self, start: Tensor, goal: Tensor, noise: Tensor, task: int | None, ddim_steps: int
    ) -> PlanOutput:
        scores = self.network(start, goal)[0][:, None].expand(noise.shape)
        return PlanOutput(None, scores, best_steps(scores))

    @torch.no_grad()
    def sub_chain_steps(self, start: ArrayLike, goal: ArrayLike) -> Tensor | None:
        if self.network.accumulator is None:  # at T=3 the one sub-chain is the whole chain
            return None
        ends = (torch.as_tensor(x, device=self.device).split(ROWS_PER_PASS) for x in (start, goal))
        parts = [self.network(*map(self.scaler, pair))[1] for pair in zip(*ends, strict=True)]
        return best_steps(torch.cat(parts))

    def objectives(self) -> list[Objective]:
        return [Objective("planner", self.network, self._loss)]

    def _loss(self, batch: Batch) -> Tensor:
        whole, sub_chains = self.network(batch.start, batch.goal)
        gamma, positions = self.config.loss.focal_gamma, sub_chain_positions(self.problem.horizon)
        loss = focal_loss(whole, batch.steps, gamma)
        if self.network.accumulator is None:
            return loss
        targets = batch.steps[:, torch.tensor(positions)]
        return loss + len(positions) * focal_loss(sub_chains, targets, gamma)

    def scopes(self) -> dict[str, list[nn.Module]]:
        net = self.network
        last = net.decoders[0] if net.accumulator is None else net.accumulator
        along_time = [net.merge, *([] if net.accumulator is None else [net.accumulator.mix])]
        return {
            "keep_fp32": [self.scaler, *along_time, last.get_submodule("head.output")],
            "head": [last.get_submodule("head")],
            "embedding": [net.embed],
        }

    def named_axes(self) -> dict[str, tuple[int, tuple[str, ...]]]:
        return {name: (0, ("steps",)) for name in self.state_dict() if ".head.output." in name}
