"""Static figures from the CUDA kernels' machine code, with no GPU: `python -m convops inspect`."""
