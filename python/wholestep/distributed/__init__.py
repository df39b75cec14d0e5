"""torch.distributed in a compiled step: collectives as nodes, and DistributedDataParallel as one graph."""
