"""The same as `retina train`, as a script for torchrun."""

from retina.cli.main import main

if __name__ == "__main__":
    main(["train"])
