import sys

from dialac_jax.cli import main

sys.exit(main())
