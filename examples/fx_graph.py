"""A graph from torch.export gets an adapter that loads onto the original model, and is merged."""

import torch
import torch.nn.functional as F
from torch import nn

import lorapass


class Block(nn.Module):
    """One block of the model that is exported."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = nn.Linear(64, 256), nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


plan = lorapass.Plan(rank=8)
rows = {0: torch.export.Dim("rows")}
graph = torch.export.export(Block(), (torch.randn(4, 64),), dynamic_shapes=[rows]).module()
# torch.fx.symbolic_trace(Block()) would serve as well.
print(lorapass.inspect(graph, plan).graph_diff("fuse-siblings"))
print(lorapass.verify(graph, plan))

model = lorapass.transform(graph, plan)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)
for step in range(60):
    x = torch.randn(32 + step, 64)
    loss = F.mse_loss(model(x), x + 1)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        print(f"loss {loss:.4f}")
lorapass.save_adapter(model, "run-fx-graph")

original = lorapass.transform(Block(), plan)
lorapass.load_adapter(original, "run-fx-graph")
merged = lorapass.merge(model)
print(f"the merged graph and the original differ by {(merged(x) - original(x)).abs().max():.1e}")
