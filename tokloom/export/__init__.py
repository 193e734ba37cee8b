"""A finished data set in other tools' layouts."""
