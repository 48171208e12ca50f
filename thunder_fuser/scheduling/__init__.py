"""Which values share a kernel, and how its threads cover them."""
