"""From a specification and a source to a `FitResult`. Start reading at `pipeline.fit_model`."""
