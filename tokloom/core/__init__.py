"""What everything stands on: settings, config files, errors and the terminal."""
