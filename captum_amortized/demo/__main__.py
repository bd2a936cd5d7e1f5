"""``captum-amortized demo``, as ``python -m captum_amortized.demo``."""

import sys

from captum_amortized.cli.commands import main

if __name__ == "__main__":
    main(["demo", *sys.argv[1:]], prog_name="captum-amortized")
