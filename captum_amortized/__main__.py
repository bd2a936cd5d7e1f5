"""The ``captum-amortized`` command, as ``python -m captum_amortized``."""

from captum_amortized.cli.commands import main

if __name__ == "__main__":
    main(prog_name="captum-amortized")
