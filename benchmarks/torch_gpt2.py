"""Times one training step of a model with GPT-2 124M's shapes, in tuned PyTorch.

It uses torch.compile, flash attention, bfloat16 autocast over float32 weights, clipping and fused AdamW.
The last line printed is JSON.
"""

import json
import statistics
import time

import torch
from torch import nn
from torch.nn import functional as F

LAYERS, DIMS, HEAD_DIMS, VOCAB, BATCH, LENGTH, STEPS = 12, 768, 64, 50304, 32, 1024, 30


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(DIMS), nn.Linear(DIMS, 3 * DIMS))
        self.from_heads = nn.Linear(DIMS, DIMS)
        self.mlp = nn.Sequential(
            nn.LayerNorm(DIMS), nn.Linear(DIMS, 4 * DIMS), nn.GELU("tanh"), nn.Linear(4 * DIMS, DIMS)
        )

    def forward(self, x):
        q, k, v = (part.transpose(1, 2) for part in self.to_qkv(x).unflatten(-1, (3, -1, HEAD_DIMS)).unbind(2))
        x = x + self.from_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(VOCAB, DIMS))
        self.positions = nn.Parameter(0.02 * torch.randn(LENGTH, DIMS))
        self.body = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(DIMS))

    def forward(self, ids, labels):
        x = (F.embedding(ids, self.table) + self.positions).bfloat16()
        return F.cross_entropy(F.linear(self.body(x), self.table).flatten(0, 1), labels.flatten())


def main():
    with torch.device("cuda"):
        model, (ids, labels) = Model(), torch.randint(VOCAB, (2, BATCH, LENGTH))
    optimizer, compiled = torch.optim.AdamW(model.parameters(), 2.5e-4, fused=True), torch.compile(model)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            loss = compiled(ids, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    speed, peak = BATCH * LENGTH / statistics.median(seconds[4:]), torch.cuda.max_memory_allocated() / 2**30
    print(json.dumps({"peer": f"torch {torch.__version__}", "tokens_per_s": round(speed), "peak_gib": round(peak, 1)}))


if __name__ == "__main__":
    main()
