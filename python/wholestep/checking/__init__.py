"""Checks of compiled code against PyTorch, and of the installation."""
