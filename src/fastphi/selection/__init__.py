"""Clients of the fitting pipeline that fit many models: the term selection of `Auto`, and `path`."""
