"""Finds the steps in a program that has marked none. docs/auto.md says how."""
