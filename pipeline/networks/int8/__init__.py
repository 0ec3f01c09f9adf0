"""8-bit integer layers for x86 CPUs, on the oneDNN inside torch."""
