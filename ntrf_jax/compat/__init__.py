"""What other libraries need worked round: neural-tangents, XLA, BLAS threads and jaxprs."""
