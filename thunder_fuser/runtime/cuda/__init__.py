"""Everything that talks to NVIDIA's software: the driver, NVRTC and the programs of the toolkit."""
