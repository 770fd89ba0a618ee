"""The checks of `retina doctor`, which compare a device's fast paths with the plain computation on the CPU."""
