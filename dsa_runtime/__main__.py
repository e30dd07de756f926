import sys

from dsa_runtime.cli import main

sys.exit(main())
