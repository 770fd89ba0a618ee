"""The same as `retina eval`, as a script for torchrun."""

from retina.cli.main import main

if __name__ == "__main__":
    main(["eval"])
