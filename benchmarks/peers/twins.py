"""The training examples' networks in PyTorch, with the same names for their parameters."""

import torch
import train_cartpole
import train_digits
import train_gpt
from torch import nn


class Gpt(nn.Module):
    def __init__(self, size):
        super().__init__()
        form = size.width, size.heads, 4 * size.width, size.dropout, "gelu"
        self.bytes = nn.Embedding(train_gpt.BYTES, size.width)
        self.places = nn.Parameter(torch.randn(size.context, size.width) * 0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*form, batch_first=True, norm_first=True)
            for _ in range(size.layers)
        )
        self.norm, self.head = nn.LayerNorm(size.width), nn.Linear(size.width, train_gpt.BYTES)
        self.mask = nn.Transformer.generate_square_subsequent_mask(size.context)

    def forward(self, text):
        x = self.bytes(text[:, :-1]) + self.places
        for layer in self.layers:
            x = layer(x, self.mask, is_causal=True)
        logits = self.head(self.norm(x))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        self.hidden, self.out = nn.Linear(64 * 4 * 4, 128), nn.Linear(128, 10)

    def forward(self, images, labels):
        x = self.conv2(self.conv1(images).relu()).relu()
        x = self.hidden(nn.functional.max_pool2d(x, 2).flatten(1)).relu()
        logits = self.out(nn.functional.dropout(x, train_digits.DROPOUT))
        return nn.functional.cross_entropy(logits, labels)


def policy():
    hidden = train_cartpole.HIDDEN
    return nn.Sequential(nn.Linear(4, hidden), nn.ReLU(), nn.Linear(hidden, 1))


def stepper(model, lr, max_norm=None, wrap=lambda x: x):
    """A function that takes one step of AdamW, by PyTorch's quickest kernel, and gives the loss."""
    optimiser, forward = torch.optim.AdamW(model.parameters(), lr, fused=True), wrap(model)

    def step(**batch):
        optimiser.zero_grad()
        (loss := forward(**{name: torch.from_numpy(x) for name, x in batch.items()})).backward()
        if max_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_norm, foreach=True)
        optimiser.step()
        return loss.item()

    return step
