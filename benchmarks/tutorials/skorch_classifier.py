"""skorch: a classifier with scikit-learn's interface, and its validation split."""

import time

import numpy as np
import torch
from sklearn.datasets import make_classification
from skorch import NeuralNetClassifier
from torch import nn

torch.manual_seed(0)
features, labels = make_classification(4000, 20, n_informative=10, random_state=0)
layers = nn.Sequential(
    nn.Linear(20, 64),
    nn.ReLU(),
    nn.Dropout(0.5),
    nn.Linear(64, 64),
    nn.ReLU(),
    nn.Linear(64, 2),
    nn.Softmax(-1),
)
net = NeuralNetClassifier(
    layers, max_epochs=120, optimizer=torch.optim.Adam, lr=1e-3, batch_size=32, verbose=0
)

began = time.perf_counter()
net.fit(features.astype(np.float32), labels)
print(time.perf_counter() - began, net.history[4, "train_loss"])
