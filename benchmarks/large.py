"""Workloads of the size that people train. run.py times them only when they are named."""

import itertools

import torch
import torch.nn.functional as F
from torch import nn
from workloads import labelled, rotating, supervised, supervised_zeroing_last, workload

GROUP = "large"


def convolution(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return layer, nn.BatchNorm2d(outputs)


def image_classifier(layers, width, options):
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, weight_decay=1e-4, **options)
    return supervised(model, optimizer), labelled(8, 3, 224, 224, classes=1000)


class Basic(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(
            *convolution(inputs, outputs, 3, stride), nn.ReLU(True), *convolution(outputs, outputs, 3)
        )
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(*convolution(inputs, outputs, 1, stride))

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


@workload(GROUP)
def resnet18(**options):
    stem = [*convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    blocks = [Basic(a, b) for a, b in itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512])]
    return image_classifier(stem + blocks, 512, options)


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        wide = 6 * inputs
        self.is_residual = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *(*convolution(inputs, wide, 1), nn.ReLU6(True)),
            *(*convolution(wide, wide, 3, stride, groups=wide), nn.ReLU6(True)),
            *convolution(wide, outputs, 1),
        )

    def forward(self, x):
        return x + self.body(x) if self.is_residual else self.body(x)


@workload(GROUP)
def mobilenet(**options):
    """Inverted residuals with depthwise convolutions, in the manner of MobileNetV2."""
    layers, width = [*convolution(3, 16, 3, 2), nn.ReLU6(True)], 16
    for outputs, repeats, stride in [(24, 2, 2), (32, 3, 2), (64, 3, 2), (96, 2, 1), (160, 2, 2)]:
        layers += [
            Inverted(width, outputs, stride),
            *(Inverted(outputs, outputs, 1) for _ in range(repeats - 1)),
        ]
        width = outputs
    return image_classifier([*layers, *convolution(width, 1280, 1), nn.ReLU6(True)], 1280, options)


class WordModel(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.lstm, self.dropout = nn.LSTM(width, width, num_layers=2), nn.Dropout(0.2)

    def forward(self, tokens):
        return self.head(self.dropout(self.lstm(self.tokens(tokens))[0])).flatten(0, 1)


@workload(GROUP)
def lstm(**options):
    model = WordModel(vocabulary=10_000, width=200)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, **options)
    batch = rotating(lambda: (torch.randint(10_000, (35, 20)), torch.randint(10_000, (35 * 20,))))
    return supervised_zeroing_last(model, optimizer, clip=0.25), batch


def fine_tuning(model, options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **options)

    def step(tokens, mask, labels):
        loss = model(input_ids=tokens, attention_mask=mask, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def padded_text(count, length, vocabulary):
    mask = torch.arange(length) < torch.randint(length // 2, length, (count, 1))
    return torch.randint(vocabulary, (count, length)), mask.long()


@workload(GROUP)
def hf_gpt2(**options):
    """transformers' GPT-2 with four layers of width 256, and its real vocabulary."""
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_positions=128, n_embd=256, n_layer=4, n_head=4, use_cache=False)

    def batch():
        tokens, mask = padded_text(4, 128, config.vocab_size)
        return tokens, mask, tokens.masked_fill(mask == 0, -100)

    return fine_tuning(GPT2LMHeadModel(config), options), rotating(batch)


@workload(GROUP)
def hf_bert(**options):
    """transformers' BERT at the "mini" size, classifying sentences."""
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
    batch = rotating(lambda: (*padded_text(8, 128, config.vocab_size), torch.randint(2, (8,))))
    return fine_tuning(BertForSequenceClassification(config), options), batch
