"""Device code, the plan that deals tiles to programs, and the parameters of each kernel."""
