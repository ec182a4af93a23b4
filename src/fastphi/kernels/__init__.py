"""The compiled kernels. docs/architecture.md describes how the parts fit."""
