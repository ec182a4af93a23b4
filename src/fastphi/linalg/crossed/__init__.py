"""The iterative form of the Hessian, for several large categories (docs/method.md)."""
