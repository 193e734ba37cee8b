"""`python -m tokloom`."""

from tokloom.cli.main import main

if __name__ == "__main__":
    main()
