"""`python -m tflayers` is the `tflayers` command."""

import sys

from tflayers.cli.main import main

sys.exit(main())
