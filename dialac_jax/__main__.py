import sys

from dialac_jax.cli.main import main

sys.exit(main())
