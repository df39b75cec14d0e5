"""Random training steps, run eagerly and compiled, and compared. `python -m fuzz --help` lists the options.

phrases.py holds what a step may say, generate.py writes programs from it, compare.py judges one, and
program.py shrinks one that fails. found.py keeps the programs that once did.
"""
