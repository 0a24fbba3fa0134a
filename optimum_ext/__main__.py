"""python -m optimum_ext"""

import sys

try:
    from .cli.main import main

    sys.exit(main())
except KeyboardInterrupt:  # before the command began
    sys.exit(130)
