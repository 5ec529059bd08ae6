"""The Triton kernels that draw, gather and decode on the device.

Triton's interpreter runs a program as one thread, so it cannot show a race. Three rules keep
races out. Programs of one launch never read what another writes. Within a program, a barrier
stands between two accesses to one place, unless both only read. And a barrier is reached only
under conditions on scalars, which every thread of the program sees alike.
"""
