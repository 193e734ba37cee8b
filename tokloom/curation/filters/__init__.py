"""The keys of `filter`. Each module measures records on the workers; rules.py applies the thresholds."""
