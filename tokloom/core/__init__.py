"""What every stage stands on: settings, the record, the store and the runner."""
