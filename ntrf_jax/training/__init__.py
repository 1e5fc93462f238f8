"""Stochastic gradient descent on the network and on its linearization."""
