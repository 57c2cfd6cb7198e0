"""`python -m iii_pgqueue` is `iii-pg`."""

from iii_pgqueue.cli import main

if __name__ == "__main__":
    main(prog_name="iii-pg")
