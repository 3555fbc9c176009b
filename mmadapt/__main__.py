"""``python -m mmadapt``."""

import sys

from mmadapt._cli import main

if __name__ == '__main__':
    sys.exit(main())
