"""The checks of scripts/check_device.py."""

from device_checks import kernels, solvers, training

CHECKS = kernels.CHECKS | training.CHECKS | solvers.CHECKS
