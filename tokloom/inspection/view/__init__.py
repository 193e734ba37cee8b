"""`tokloom view`: a page on loopback to browse a result."""
