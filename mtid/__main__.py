"""`python -m mtid`, which is how `torchrun -m mtid train` starts its workers."""

from mtid.cli import main

main()
