"""Trains a character-level GPT on a text file, then writes some text of its own."""

import argparse
import inspect
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import wholestep

BATCH, CONTEXT, WIDTH = 16, 32, 64


class GPT(nn.Module):
    def __init__(self, vocabulary, layers):
        super().__init__()
        self.characters, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, tokens):
        length = tokens.size(1)
        x = self.characters(tokens) + self.positions(torch.arange(length))
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="UTF-8; by default, the source of argparse")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--page", help="where to save the step's explanation, as HTML")
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else inspect.getsource(argparse)
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) <= CONTEXT:
        parser.error(f"the text must be longer than {CONTEXT} characters")
    alphabet = {character: number for number, character in enumerate(sorted(set(text)))}
    windows = torch.tensor([alphabet[character] for character in text]).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(0)
    model = GPT(len(alphabet), options.layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps)

    @wholestep.compile(fullgraph=True)
    def step(batch):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    for number in range(1, options.steps + 1):
        loss = step(windows[torch.randint(len(windows), (BATCH,))])
        schedule.step()  # a new learning rate recompiles nothing
        if number % 200 == 0 or number in (1, options.steps):
            print(f"step {number}: loss {loss:.3f}", flush=True)

    tokens = windows[:1, :1]
    with torch.no_grad():
        for _ in range(300):
            chances = model(tokens[:, -CONTEXT:])[:, -1].div(0.7).softmax(-1)
            tokens = torch.cat([tokens, chances.multinomial(1)], 1)
    print("".join(map(list(alphabet).__getitem__, tokens[0].tolist())))
    print(wholestep.stats(step))
    if options.page:
        wholestep.explain(step).save(options.page)


if __name__ == "__main__":
    main()
