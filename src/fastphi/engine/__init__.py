"""The layout of a bound basis, and the passes over one chunk of rows. `design_matrix.DesignMatrix` is the interface."""
