import sys

from arc_train.launcher import main

sys.exit(main())
