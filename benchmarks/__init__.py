"""The asv suite. `reports` has no __init__.py, so that asv does not import the peers that it needs."""
