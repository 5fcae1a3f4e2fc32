"""`python -m lorapass`."""

from lorapass.cli import main

if __name__ == "__main__":
    main(prog_name="lorapass")
