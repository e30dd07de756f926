import sys

from dsa_runtime.cli import main

if __name__ == "__main__":
    sys.exit(main())
