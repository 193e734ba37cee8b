"""What every other package uses: settings, config files, errors and the terminal."""
