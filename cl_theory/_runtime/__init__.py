"""Files, threads, devices and hosts."""
