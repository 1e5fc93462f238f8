"""The generalization bounds: host drivers that check input and work in float64."""
