"""Makes `python -m arc_train` run the `arc-train` command."""

import sys

from arc_train.launcher import main

sys.exit(main())
