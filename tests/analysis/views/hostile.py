"""A model whose names try to become markup, and whose layers have no numbers."""

from torch import nn

HOSTILE = (
    "<img src=x onerror=alert(1)>",
    "</script></title><script>alert(2)</script><!--",
    '"]; evil [label="\\N &lt;b&gt; {a|b} $data\\',
    "\x1b[2J\u202e\nend",
)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.add_module(HOSTILE[2], nn.Linear(12, 20))
        self.add_module(HOSTILE[0], nn.Linear(20, 12))

    def forward(self, x):
        up, down = self.children()
        return x + down(up(x).tanh())


class Tower(nn.Module):
    def __init__(self, blocks):
        super().__init__()
        self.first, self.blocks = nn.Linear(7, 12), nn.ModuleDict(blocks)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks.values():
            x = block(x)
        return x
