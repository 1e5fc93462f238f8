"""The estimators and the label audit, by kernel ridge regression."""
