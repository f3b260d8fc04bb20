import sys

from headrace_triton.cli import main

sys.exit(main())
