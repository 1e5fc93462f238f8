"""Host code that plans a route and solves a kernel's linear systems."""
