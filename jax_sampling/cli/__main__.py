import sys

from jax_sampling.cli import main

if __name__ == "__main__":
    sys.exit(main())
