"""`Run` and the nine stages. Users' stage scripts import these modules."""
