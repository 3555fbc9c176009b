"""``mmadapt train``, at the path where an OpenMMLab project keeps it."""

import sys

from mmadapt._cli import main

if __name__ == '__main__':
    sys.exit(main(['train', *sys.argv[1:]]))
