import sys

from vdgan.cli.main import main

sys.exit(main())
