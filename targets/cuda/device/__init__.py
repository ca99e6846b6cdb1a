"""What runs on the GPU, in Triton's language. Only these modules import Triton, and only to compile."""
