"""The fitted model as users see it: `Model` and `Path`, with their summary, plots and archive."""
