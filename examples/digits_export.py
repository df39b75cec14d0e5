"""Exports a digit classifier's training step, and trains it in a C program that has no Python or torch.

The same step then runs eagerly on the same batches, for comparison. Building the program needs CMake.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import wholestep

BATCH = 36
TEST_IMAGES = 10 * BATCH
EPOCHS = 30


def build_program(folder):
    """Builds digits_export/train.c against the exported project."""
    cmake = shutil.which("cmake", path=os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    source, build = Path(__file__).with_suffix(""), folder / "build"
    if not cmake:
        sys.exit("CMake was not found: pip install cmake")
    for options in ["-S", source, "-B", build, f"-DEXPORTED={folder.resolve()}"], ["--build", build]:
        subprocess.run([cmake, *options], check=True, stdout=subprocess.DEVNULL)
    return build / "train"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default="build/digits", type=Path, help="where to export to")
    folder = parser.parse_args().folder
    torch.manual_seed(0)
    pixels, classes = load_digits(return_X_y=True)
    order = torch.randperm(len(classes))
    images, labels = torch.tensor(pixels / 16).float()[order], torch.tensor(classes)[order]
    batches = list(zip(images[TEST_IMAGES:].split(BATCH), labels[TEST_IMAGES:].split(BATCH), strict=True))
    del batches[-1]  # it is short

    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def accuracy(model_state):
        guesses = torch.func.functional_call(model, model_state, images[:TEST_IMAGES]).argmax(1)
        return (guesses == labels[:TEST_IMAGES]).float().mean()

    wholestep.export(step, *batches[0]).save(folder, name="digits")
    (folder / "batches").write_bytes(b"".join(x.numpy().tobytes() for batch in batches for x in batch))
    print(f"Exported to {folder}; building", flush=True)
    program = build_program(folder)
    print(f"\nIn C, {program} of {program.stat().st_size / 1024:.0f} KiB", flush=True)
    subprocess.run([program, folder / "state.safetensors", folder / "batches", str(EPOCHS)], check=True)
    print(f"  held-out accuracy  {accuracy(wholestep.load(folder).state_dict()['model']):.1%}")

    print("\nIn eager PyTorch", flush=True)
    began = time.perf_counter()
    losses = [step(x, y) for x, y in batches * EPOCHS]
    print(f"  last epoch's loss  {torch.stack(losses[-len(batches) :]).mean():.6f}")
    print(f"  step time          {(time.perf_counter() - began) / len(losses) * 1e6:.1f} us")
    print(f"  held-out accuracy  {accuracy(model.state_dict()):.1%}")


if __name__ == "__main__":
    main()
